"""A successor goes on with generators that the dataset makes or seeds on first use."""

import dataclasses
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from support.data import as_is, assert_same
from support.faults import Faults
from torch.utils.data import ConcatDataset, Dataset, get_worker_info

from shmloader import WorkerDiedError, make_loader, stats


class SeedsOnFirstUse(Dataset):
    def __init__(self, faults, how):
        self.faults, self.how, self.pid = faults, how, os.getpid()
        self.rng = None if how == "makes" else np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if self.pid != os.getpid():
            self.pid, seed = os.getpid(), get_worker_info().seed % 2**32
            if self.how == "seeds the global":
                np.random.seed(seed)
            elif self.how == "seeds its own":
                self.rng.bit_generator.state = np.random.PCG64(seed).state
            elif self.how != "spawns":
                self.rng = np.random.default_rng(seed)
        self.faults.at(index)
        rng = self.rng
        if self.how == "spawns":
            rng = np.random.default_rng(rng.bit_generator._seed_seq.spawn(1)[0])
        return rng.random(), np.random.rand()


@pytest.mark.parametrize(
    ("how", "parts"),
    [
        ("makes", 300),
        ("replaces", 1),
        ("replaces", 2),
        ("seeds its own", 2),
        ("seeds the global", 1),
        ("spawns", 1),
    ],
)
def test_a_generator_that_is_made_or_seeded_on_first_use(how, parts, tmp_path):
    def run(plan, **options):
        datasets = [SeedsOnFirstUse(Faults(tmp_path, plan), how) for _ in range(parts)]
        batches = [[0], [6, 8], [1], [4], [7], [5]] if parts > 1 else [[0, 1], [2, 3], [4, 5]]
        options |= {"batch_sampler": batches, "num_workers": 1, "multiprocessing_context": "fork"}
        torch.manual_seed(0)
        return list(make_loader(ConcatDataset(datasets), **options))

    assert_same(run({4: ["kill"]}, max_restarts=1), run({}, transport="stock"))


class Part(Dataset):
    """Six samples, from `first` on."""

    def __init__(self, faults, first):
        self.faults, self.first = faults, first

    def __len__(self):
        return 6

    def __getitem__(self, index):
        drawn = self.draw(index)
        return self.faults.at(self.first + index), drawn

    def draw(self, index):
        return random.random()


class Makes(Part):
    rng = None

    def draw(self, index):
        self.rng = self.rng or random.Random(get_worker_info().seed + self.first)
        return self.rng.random()


class MakesByChance(Makes):
    def draw(self, index):
        return random.random() < 0.3 and super().draw(index)


class Seeds(Part):
    def __init__(self, *args):
        super().__init__(*args)
        self.rng, self.is_seeded = random.Random(0), False

    def draw(self, index):
        if not self.is_seeded:
            self.is_seeded = True
            self.rng.seed(get_worker_info().seed + self.first)
        return self.rng.random()


class SeedsTheGlobal(Part):
    is_seeded = False

    def draw(self, index):
        if not self.is_seeded:
            self.is_seeded = True
            random.seed(get_worker_info().seed + self.first)
        return random.random()


class ChangesItsRows(Part):
    def __init__(self, *args):
        super().__init__(*args)
        self.rows = [0.0] * 6

    def draw(self, index):
        self.rows[index] += random.random()
        return self.rows[index]


def loader_of(kinds, faults, **options):
    dataset = ConcatDataset([kind(faults, 6 * place) for place, kind in enumerate(kinds)])
    options = {"num_workers": 1, "collate_fn": as_is, "multiprocessing_context": "fork"} | options
    return make_loader(dataset, 4, generator=torch.Generator().manual_seed(0), **options)


@pytest.mark.parametrize(
    "kinds",
    [
        (Makes, Makes, Makes),
        (Seeds, Seeds, Seeds),
        (Part, Seeds, Makes),
        (MakesByChance,) * 3,
        (ChangesItsRows,) * 3,
    ],
    ids=lambda kinds: "-".join(kind.__name__ for kind in kinds),
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_death_at_any_sample_changes_no_batch(kinds, shuffle, tmp_path):
    expected = list(loader_of(kinds, Faults(tmp_path), shuffle=shuffle, transport="stock"))
    for index in range(0, 18, 2):
        faults = Faults(tmp_path, {index: ["kill"]})
        loader = loader_of(kinds, faults, shuffle=shuffle, max_restarts=1)
        assert (list(loader), stats(loader).restarts) == (expected, 1), index


@pytest.mark.parametrize("index", [4, 8, 10, 12, 16])
def test_parts_that_are_read_in_order_may_each_seed_one_generator(index, tmp_path):
    expected = list(loader_of([SeedsTheGlobal] * 3, Faults(tmp_path), transport="stock"))
    faults = Faults(tmp_path, {index: ["kill"]})
    assert list(loader_of([SeedsTheGlobal] * 3, faults, max_restarts=1)) == expected


def test_when_every_load_kills_the_rehearsals_are_soon_given_up(tmp_path, caplog):
    plan = {index: [None] * (index < 44) + ["kill"] * 9 for index in range(48)}
    loader = loader_of([Makes] * 8, Faults(tmp_path, plan), max_restarts=1)
    with pytest.raises(WorkerDiedError, match="killed a worker twice"):
        list(loader)
    assert stats(loader).restarts == 6
    assert ["draws may differ" in line for line in caplog.messages] == [False] * 5 + [True]


@pytest.mark.parametrize("rehearsed", [(0, 1), (6, 6), (0, 5, 5, 6)])
def test_a_few_deaths_in_the_rehearsals_change_no_batch(rehearsed, tmp_path):
    order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 9, 13, 10, 14]
    expected = list(loader_of([Makes] * 3, Faults(tmp_path), sampler=order, transport="stock"))
    plan = {8: ["kill"]} | {it: [None] + ["kill"] * rehearsed.count(it) for it in rehearsed}
    loader = loader_of([Makes] * 3, Faults(tmp_path, plan), sampler=order, max_restarts=1)
    assert (list(loader), stats(loader).restarts) == (expected, 1 + len(rehearsed))


def test_a_death_in_a_rehearsal_and_one_in_a_later_epoch(tmp_path):
    def run(plan, **options):
        loader = loader_of([Makes] * 3, Faults(tmp_path, plan), persistent_workers=True, **options)
        return [list(loader), list(loader)], loader

    got, loader = run({9: ["kill"], 1: [None, "kill"], 17: [None, "kill"]}, max_restarts=2)
    assert (got, stats(loader).restarts) == (run({}, transport="stock")[0], 3)


def test_a_successors_first_batch_may_raise(tmp_path):
    def after_the_error(plan, **options):
        order = [0, 0, 0, 0, 1, 2, 3, 4, 5, 5]
        batches = iter(loader_of([Makes], Faults(tmp_path, plan), sampler=order, **options))
        next(batches)
        with pytest.raises(ValueError, match="a corrupt file"):
            next(batches)
        return list(batches)

    errors = {3: ["raise"] * 9}
    expected = after_the_error(errors, transport="stock")
    assert after_the_error(errors | {1: ["kill"]}, max_restarts=1) == expected


@pytest.mark.parametrize("at_once", [False, True])
def test_a_sample_that_has_gone_bad_since_does_not_end_the_epoch(at_once, tmp_path):
    class Whole(Part):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    faults = Faults(tmp_path, {1: [None] + ["kill"] * 9, 4: ["kill"] * 9})
    dataset = (Whole if at_once else Part)(faults, 0)
    loader = make_loader(dataset, 2, num_workers=1, max_bad_samples=1)
    assert [batch[0].tolist() for batch in loader] == [[0, 1], [2, 3], [5, 5]]
    assert ([sample.index for sample in stats(loader).bad_samples], faults.loads(1)) == ([4], 6)


class MakesAfterReading(Makes):
    def __getitem__(self, index):
        return self.faults.at(self.first + index), self.draw(index)


class SeedsAfterReading(Seeds):
    __getitem__ = MakesAfterReading.__getitem__


@dataclasses.dataclass(slots=True)
class Jitter:
    rng: object = None


class MakesOutOfSight(Part):
    """The generator goes into a slot, where the search that a later batch sets off finds it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.jitter = Jitter()

    def draw(self, index):
        if index == 1:
            self.new_attribute = []
        if index in (4, 5):
            self.jitter.rng = self.jitter.rng or random.Random(1)
            return self.jitter.rng.random()
        return 0


@pytest.mark.parametrize("kind", [MakesAfterReading, SeedsAfterReading, MakesOutOfSight])
def test_a_rehearsal_that_does_not_reach_its_generator(kind, tmp_path):
    order = [0, 0, 0, 0, 4, 4, 4, 4, *[1] * 16, 2, 5, 5, 5, 5]
    faults = Faults(tmp_path, {2: ["kill"], 0: [None] * 4 + ["raise"]})
    expected = list(loader_of([kind], Faults(tmp_path), sampler=order, transport="stock"))
    assert list(loader_of([kind], faults, sampler=order, max_restarts=1)) == expected


def test_a_generator_for_each_index_in_a_large_dict(tmp_path):
    class PerIndex(Part):
        def __len__(self):
            return 400

        def draw(self, index):
            rngs = vars(self).setdefault("rngs", {})
            return rngs.setdefault(index, random.Random(index)).random()

    def run(plan, **options):
        loader = loader_of([PerIndex], Faults(tmp_path, plan), persistent_workers=True, **options)
        return [list(loader), list(loader)]

    assert run({380: [None, "kill"]}, max_restarts=1) == run({}, transport="stock")


def test_a_generator_that_only_a_rehearsal_has_moved_is_put_back(tmp_path):
    epoch = multiprocessing.RawValue("i")

    class Curriculum(Part):
        def draw(self, index):
            return random.random(), epoch.value and np.random.rand()

    def run(plan, **options):
        loader = loader_of([Curriculum], Faults(tmp_path, plan), persistent_workers=True, **options)
        return [list(loader) for epoch.value in range(2)]

    assert run({1: [None, "kill"]}, max_restarts=1) == run({}, transport="stock")


def test_the_timeout_is_for_each_rehearsal(tmp_path):
    class SlowAgain(Makes):
        def draw(self, index):
            time.sleep(0.5 * (index == 0 and self.faults.loads(47) > 0))
            return super().draw(index)

    faults = Faults(tmp_path, {47: ["kill"]})
    assert len(list(loader_of([SlowAgain] * 8, faults, max_restarts=1, timeout=3))) == 12


def test_an_error_of_worker_init_fn_in_a_successor_reaches_the_loop(tmp_path):
    faults = Faults(tmp_path, {5: ["kill"], 100: [None, "raise"]})
    loader = loader_of([Makes], faults, worker_init_fn=lambda _: faults.at(100), max_restarts=1)
    with pytest.raises(ValueError, match="a corrupt file"):
        list(loader)
