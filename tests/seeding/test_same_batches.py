"""With a seed, nothing but the seed and the epoch decides a batch."""

import functools
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.data import Items, MiB
from support.draws import Draws, Mixup, Transform, epochs, plain, samples, seeded
from support.faults import Faults
from support.fresh import environment
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import shmloader
from shmloader import RingContext, SeededLoader, make_loader
from shmloader._os.linux.procfs import read_counters


class AtOnce(Draws):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


TRANSFORM = Transform()


class Settings:
    rng = np.random.default_rng()


def from_a_global(index):
    return index, torch.tensor(TRANSFORM()) + Settings.rng.random()


def with_two_names(dataset):
    dataset.first, dataset.second = 2 * [dataset.transforms["train"][0]]
    return dataset


class Records:
    def __init__(self):
        transform = Transform()
        self.shared = [{"transform": transform} for _ in range(300)]
        self.halves = 150 * [random.Random()] + 150 * [random.Random()]
        self.own = [random.Random() for _ in range(300)]
        self.middle = {key: random.Random() if 20 < key < 280 else None for key in range(300)}
        self.last = dict.fromkeys(range(300)) | {"rng": random.Random()}

    def __getitem__(self, index):
        draws = self.own[index].random() + self.halves[index].random()
        draws += self.middle[150].random() + self.last["rng"].random()
        return index, self.shared[index]["transform"]()[3] + draws


class Registered:
    """A part that makes its generator on first use, and then joins a list that all parts share."""

    def __init__(self, registry):
        self.registry, self.rng = registry, None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if self.rng is None:
            self.rng = np.random.default_rng()
            self.registry.append(self)
        return index, self.rng.random()


def registered_parts(at_once):
    registry = []
    parts = [Registered(registry) for _ in range(3)]
    registry += parts * at_once
    return ConcatDataset(parts)


class Pooled:
    """A part whose new generator has a shorter path through the pool that all parts share."""

    def __init__(self, pool, key):
        self.pool, self.key, self.state = pool, key, {}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.state["rng"] = self.pool.setdefault(self.key, random.Random())
        return self.key, self.state["rng"].random()


def pooled_parts():
    pool = {}
    return ConcatDataset([Pooled(pool, key) for key in range(6)])


class LateSettings:
    scale = 2


class Refusing(type):
    __hash__ = None


class Unhashable(metaclass=Refusing):
    scale = 3


def from_late_settings(index):
    if not hasattr(LateSettings, "rng"):
        LateSettings.rng = np.random.default_rng()
    return index, LateSettings.rng.random() * Unhashable.scale


class Buckets:
    """A batch sampler that draws as it goes, and uses one list for all its batches."""

    def __iter__(self):
        order, batch = np.random.permutation(22).tolist(), []
        while order:
            batch[:] = [order.pop() for _ in range(min(random.randint(1, 5), len(order)))]
            yield batch


SETTINGS = [
    {"num_workers": 1},
    {"num_workers": 3, "persistent_workers": True},
    {"num_workers": "auto"},
    {"num_workers": 2, "max_restarts": 1, "max_bad_samples": 1},
    {"num_workers": 2, "transport": "stock"},
    {"num_workers": 2, "transport": "stock", "persistent_workers": True},
    {"transport": "stock"},
]
LOADERS = {
    "shuffle": lambda: {},
    "collate": lambda: {"collate_fn": Mixup(), "drop_last": True},
    "no batches": lambda: {"batch_size": None},
    "at once": lambda: {"dataset": AtOnce()},
    "subset": lambda: {"dataset": Subset(Draws(), range(3, 20))},
    "parts": lambda: {
        "dataset": Subset(ConcatDataset([Draws(8), with_two_names(Draws(9))]), range(1, 17))
    },
    "parts that register": lambda: {"dataset": registered_parts(at_once=False), "batch_size": 1},
    "registered parts": lambda: {"dataset": registered_parts(at_once=True), "batch_size": 1},
    "pooled parts": lambda: {"dataset": pooled_parts(), "batch_size": 1},
    "global": lambda: {"dataset": Items(from_a_global, 9)},
    "records": lambda: {"dataset": Records(), "sampler": range(0, 300, 30)},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1] * 22, 30)},
    "buckets": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_batches_are_those_of_no_workers(kind):
    expected = epochs(seeded(**LOADERS[kind]()))
    assert expected[0] != expected[1]
    for settings in SETTINGS:
        assert epochs(seeded(**LOADERS[kind](), **settings)) == expected, settings


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 64, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn"},
        {"num_workers": 2, "multiprocessing_context": "forkserver", "persistent_workers": True},
    ],
    ids=str,
)
def test_many_workers_and_every_start_method(settings):
    assert epochs(seeded(collate_fn=Mixup(), **settings)) == epochs(seeded(collate_fn=Mixup()))


def test_a_generator_that_the_first_call_puts_into_a_class():
    options = {"multiprocessing_context": "fork"}  # So that this process's class never gets one.
    one, two = (seeded(Items(from_late_settings, 9), num_workers=n, **options) for n in (1, 2))
    assert epochs(one) == epochs(two)


class HoldsTheGlobalGenerator:
    def __init__(self):
        self.angle = functools.partial(random.randint, 0, 999)

    def __getitem__(self, index):
        return self.angle(), random.random()


def test_a_dataset_that_holds_a_global_generator_under_spawn():
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    dataset = HoldsTheGlobalGenerator()
    assert epochs(seeded(dataset, sampler=[1], **options), 1) == epochs(
        seeded(dataset, sampler=[1]), 1
    )


class CountsItsEpochs:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from range(self.epoch, self.epoch + 4)
        self.epoch += 1


def test_a_sampler_that_counts_its_own_epochs():
    got = epochs(seeded(sampler=CountsItsEpochs(), batch_size=2, num_workers=2))
    assert got == epochs(seeded(sampler=CountsItsEpochs(), batch_size=2))
    assert [batch[0] for batch in got[1]] == [[1, 2], [3, 4]]


def one_draw(index):
    return index, random.random()


def test_a_spawned_worker_on_stock():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "transport": "stock"}
    dataset = Items(one_draw, 6)
    expected = epochs(seeded(dataset, sampler=[1, 2]), 1)
    assert epochs(seeded(dataset, sampler=[1, 2], **options), 1) == expected


def test_the_switch_to_stock_changes_no_batch(monkeypatch):
    expected = epochs(seeded())
    monkeypatch.setenv("SHMLOADER_TRANSPORT", "stock")
    assert epochs(seeded(num_workers=2)) == epochs(seeded()) == expected


def test_restarts_change_no_batch(tmp_path):
    faults = Faults(tmp_path, {3: ["kill"], 9: [None, "segfault"], 15: ["raise"]})
    loader = seeded(Draws(visit=faults.at), num_workers=2, max_restarts=2, max_bad_samples=1)
    assert epochs(loader) == epochs(seeded())
    assert shmloader.stats(loader).restarts == 2


def test_no_draw_comes_twice():
    def repeats(seed, rank):
        sampler = DistributedSampler(range(2), 2, rank)
        return seeded(sampler=[5] * 6, seed=seed), seeded(Subset(Draws(), [5, 5]), sampler=sampler)

    loaders = [*repeats(0, 0), *repeats(1, 1)]
    draws = [it for loader in loaders for _ in range(2) for _, row in samples(loader) for it in row]
    assert len(set(draws)) == len(draws) == 9 * 2 * 14


def test_draws_depend_on_neither_the_batch_size_nor_the_number_of_ranks():
    assert samples(seeded(batch_size=3)) == samples(seeded(batch_size=7))
    dataset = Draws(24)
    shares = [samples(seeded(dataset, sampler=DistributedSampler(dataset, 3, n))) for n in range(3)]
    whole = samples(seeded(dataset, sampler=DistributedSampler(dataset, 1, 0)))
    assert shares == [whole[0::3], whole[1::3], whole[2::3]]


def test_the_draws_of_a_release_stay_the_same():
    """A stored state resumes into these."""
    [(index, draws), *_] = samples(seeded())
    assert (index, round(draws[0], 6), round(draws[1], 6)) == (7, -0.451549, -0.991785)


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"transport": "stock"}], ids=str)
@pytest.mark.parametrize("kind", ["shuffle", "collate", "weighted", "buckets"])
def test_the_trainers_generators_are_neither_read_nor_moved(kind, settings):
    def run(seed, loads):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        dataset, generator = Draws(), torch.Generator().manual_seed(3)
        held = dataset.transforms["train"][0].own[0]
        held.seed(seed)
        loader = seeded(dataset, generator=generator, **LOADERS[kind](), **settings)
        batches = epochs(loader, loads)
        own = torch.rand(1, generator=generator).item()
        return batches, (
            random.random(),
            np.random.rand(),
            torch.rand(1).item(),
            held.random(),
            own,
        )

    assert run(1, 1)[0] == run(2, 1)[0]
    assert run(1, 1)[1] == run(1, 0)[1]


def test_ranks_that_seed_their_samplers_differently_keep_different_orders():
    def orders(rank):
        generator = torch.Generator().manual_seed(rank)
        subset = SubsetRandomSampler(range(22), generator)
        return epochs(seeded(sampler=subset)), epochs(seeded(generator=generator))

    assert orders(0) == orders(0)
    assert all(ours != theirs for ours, theirs in zip(orders(0), orders(1), strict=True))


THREADS = """
import shmloader, torch
from support.data import Items
dataset = Items(lambda index: torch.rand(1_000_000).sum().item(), 8)
def sums(workers):
    method = "fork" if workers else None
    loader = shmloader.make_loader(dataset, None, num_workers=workers, seed=0, multiprocessing_context=method)
    return list(loader)
expected = sums(1)
torch.set_num_threads(4)
assert sums(0) == expected and torch.get_num_threads() == 4
"""  # noqa: E501


def test_sums_do_not_depend_on_the_trainers_threads():
    assert subprocess.run([sys.executable, "-c", THREADS], env=environment()).returncode == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_two_iterators_at_once_differ_and_an_unused_one_costs_no_epoch(workers):
    first, second = epochs(seeded())
    loader = seeded(num_workers=workers)
    _unused = iter(loader)
    pairs = [(plain(a), plain(b)) for a, b in zip(loader, loader, strict=True)]
    assert pairs == list(zip(first, second, strict=True))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_set_epoch_between_iter_and_next(settings):
    batches = iter(loader := seeded(**settings))
    loader.sampler.set_epoch(1)
    assert [list(map(plain, batches)), *epochs(loader, 1)] == epochs(seeded(), 3)[1:]


def test_a_loader_made_for_each_epoch_follows_set_epoch():
    def epoch(number):
        loader = seeded()
        loader.sampler.set_epoch(number)
        return epochs(loader, 1)[0]

    assert [epoch(0), epoch(1)] == epochs(seeded())


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_install_and_a_context_fix_the_draws_and_leave_the_order(workers):
    def run(dataset=None, **options):
        torch.manual_seed(5)
        return epochs(DataLoader(dataset or Draws(), 4, True, num_workers=workers, **options))

    orders = [[batch[0] for batch in epoch] for epoch in run([(n,) for n in range(22)])]
    expected = [epochs(seeded(batch_sampler=it, batch_size=1))[n] for n, it in enumerate(orders)]
    if workers:
        assert run(multiprocessing_context=RingContext(seed=0)) == expected
    shmloader.install(seed=0)
    try:
        assert run() == expected
    finally:
        shmloader.uninstall()


def test_two_iterators_of_a_loader_with_a_seeded_context_differ():
    loader = DataLoader(Draws(), 4, num_workers=1, multiprocessing_context=RingContext(seed=0))
    assert all(plain(a) != plain(b) for a, b in zip(loader, loader, strict=True))


class Paths(Items):
    def __init__(self):
        super().__init__(int, 1)
        self.paths = [f"{number:060}" for number in range(400_000)]
        self.by_number = dict(enumerate(self.paths))

    def __getitem__(self, index):
        return read_counters("/proc/self/smaps_rollup")["Private_Dirty"] << 10


def test_the_search_does_not_make_a_forked_worker_copy_a_large_list_or_dict():
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    [plain], [with_a_seed] = (make_loader(Paths(), None, seed=it, **options) for it in (None, 0))
    assert with_a_seed < plain + 16 * MiB


def test_an_object_whose_class_has_no_module():
    """SWIG makes such classes, as for SentencePiece."""

    class Nameless(type):
        @property
        def __module__(cls):
            raise AttributeError("__module__")

    (dataset := Draws()).tokenizer = Nameless("Tokenizer", (), {})()
    assert epochs(seeded(dataset)) == epochs(seeded())


def test_a_loader_inside_a_dataset_draws_from_its_samples_key():
    dataset = Items(lambda _: next(iter(DataLoader(Items(lambda _: random.random(), 1)))), 4)
    shmloader.install(seed=0)
    try:
        with_none, with_one = (list(DataLoader(dataset, None, num_workers=n)) for n in (0, 1))
    finally:
        shmloader.uninstall()
    assert with_none == with_one and len({it.item() for it in with_one}) == 4


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_is_refused_or_left_unseeded(workers):
    with pytest.raises(ValueError, match=r"map-style.*StatefulDataLoader"):
        make_loader(Stream(), num_workers=workers, seed=0)
    shmloader.install(seed=0)
    try:
        with pytest.warns(RuntimeWarning, match="seed has no effect on an IterableDataset"):
            assert list(DataLoader(Stream(), None, num_workers=workers)) == [0, 1, 2]
    finally:
        shmloader.uninstall()


@pytest.mark.parametrize("bad", [1.5, "0", True, float("nan"), float("inf"), [0]])
def test_a_seed_that_is_no_whole_number(bad):
    with pytest.raises(ValueError, match="seed must be a whole number"):
        make_loader([1], seed=bad)


def test_seeds_as_people_type_them():
    assert epochs(seeded(seed=np.int64(7))) == epochs(seeded(seed=7.0)) == epochs(seeded(seed=7))
    assert epochs(seeded(seed=-1, num_workers=1)) != epochs(seeded(seed=2**80, num_workers=1))
    assert repr(RingContext(seed=0)).endswith("seed=0)")


def test_only_a_seeded_loader_has_a_state():
    assert not hasattr(make_loader([1]), "state_dict")
    given = make_loader([1], num_workers=1, multiprocessing_context=RingContext(seed=3))
    assert type(given) is SeededLoader and given.seed == 3
    assert b"shmloader._" not in pickle.dumps(given)


def test_settings_that_change_later_keep_the_seed():
    loader = seeded()
    loader.num_workers, loader.multiprocessing_context = 2, None
    assert epochs(loader) == epochs(seeded())
    assert shmloader.stats(loader).transport == "ring"
