"""max_restarts: an epoch with deaths is the epoch without them."""

import functools
import gc
import itertools
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from support import procfs
from support.data import Items, MiB, Patterns, assert_same, pattern
from support.faults import Faults, segfault
from support.fresh import run_fresh, wait_for
from support.pinning import pretend_accelerator
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import shmloader
from shmloader import RingContext, ShmLoaderError, WorkerDiedError, make_loader, stats
from shmloader._indices import snapshot
from shmloader._pool import pool
from shmloader._recovery.successors import Successors


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.randn(1)


class Random(Dataset):
    def __init__(self, faults, length=24):
        self.faults, self.length, self.offset = faults, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        drawn = draws()
        self.faults.at(index)
        return index + self.offset, drawn, torch.rand(8192)


class RandomAtOnce(Random):
    def __getitems__(self, indices):
        shared = random.random()
        return [(self[index], shared) for index in indices]


class Stream(IterableDataset):
    def __init__(self, faults):
        self.faults = faults

    def __iter__(self):
        worker = get_worker_info().id
        order = list(range(worker * 100, worker * 100 + 10 + 7 * worker))
        random.shuffle(order)
        return (self._sample(index) for index in order)

    def _sample(self, index):
        self.faults.at(index)
        return index, draws()


def reseed(worker):
    np.random.seed(np.random.randint(1000) + worker)


def epochs(dataset, count=2, between=lambda: None, **options):
    options = {"batch_size": 3, "num_workers": 2, "worker_init_fn": reseed} | options
    loader = make_loader(dataset, generator=torch.Generator().manual_seed(1), **options)
    return [(list(loader), between())[0] for _ in range(count)], loader


def undisturbed(make, tmp_path, **options):
    options |= {"multiprocessing_context": "fork", "transport": "stock", "pin_memory": False}
    return epochs(make(Faults(tmp_path)), **options)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True},
        {"persistent_workers": True, "pin_memory": True},
        {"num_workers": 1, "prefetch_factor": 1, "ring_bytes": "256KiB"},
        {"batch_size": None},
        {"multiprocessing_context": "spawn"},
        {"multiprocessing_context": "forkserver", "persistent_workers": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [Random, Stream])
def test_epochs_are_identical(make, options, tmp_path, monkeypatch):
    if options.get("pin_memory"):
        pretend_accelerator(monkeypatch.setattr)
        # The pin thread must hear a successor without waiting for its own timeout.
        monkeypatch.setattr(torch.utils.data._utils.pin_memory, "MP_STATUS_CHECK_INTERVAL", 1000)
    options = options | {"shuffle": make is Random}
    # The first two die in the first epoch, and the third at its second load.
    faults = Faults(tmp_path, {0: ["kill"], 7: ["segfault"], 4: [None, "exit"]})
    got, loader = epochs(make(faults), max_restarts=3, **options)
    assert_same(got, undisturbed(make, tmp_path, **options))
    assert stats(loader).restarts == 3


class Jitter:
    def __init__(self):
        self.rngs = {"python": random.Random(1), "torch": torch.Generator().manual_seed(2)}
        self.legacy, self.lazy = functools.partial(np.random.RandomState(3).rand, 1), None

    def __call__(self):
        if self.lazy is None:
            self.lazy = np.random.Generator(np.random.Philox(get_worker_info().seed))
        python, torchs = self.rngs.values()
        return (
            python.gauss(0, 1),
            torch.rand(1, generator=torchs),
            self.legacy(),
            self.lazy.random(),
        )


class OwnGenerators(Random):
    def __init__(self, faults):
        super().__init__(faults)
        self.paths, self.transforms = list(map(str, range(1000))), [(Jitter(),)]

    def __getitem__(self, index):
        drawn = self.rng.integers(1000), self.transforms[0][0]()
        return self.faults.at(index), drawn


def give_a_generator(worker):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}], ids=str
)
def test_a_datasets_own_generators_go_on_where_they_were(options, tmp_path):
    options = options | {"worker_init_fn": give_a_generator}
    faults = Faults(tmp_path, {0: [None, None, "kill"], 13: ["kill"], 19: ["raise", "kill"]})
    got, loader = epochs(OwnGenerators(faults), 3, max_restarts=3, max_bad_samples=1, **options)
    assert_same(got, undisturbed(OwnGenerators, tmp_path, count=3, **options))
    assert (stats(loader).restarts, stats(loader).bad_samples) == (3, ())


class Watched(Random):
    def __getstate__(self):
        SEEN.append(LIVE[0].offset)
        return vars(self)

    def __del__(self):
        if LIVE and self.faults is LIVE[0].faults:
            SEEN.append("finalised")


SEEN, LIVE = [], []
os.register_at_fork(before=lambda: LIVE and SEEN.append(LIVE[0].offset))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_starting_a_successor_leaves_the_trainers_dataset_alone(method, tmp_path):
    LIVE[:] = [dataset := Watched(Faults(tmp_path, {9: ["kill"]}), 12)]
    options = {"num_workers": 1, "max_restarts": 1, "multiprocessing_context": method}
    batches = iter(make_loader(dataset, None, **options))
    dataset.offset, SEEN[:] = 100, []
    assert [batch[0] for batch in batches] == list(range(12))
    LIVE.clear()
    assert set(SEEN) == {100}


def test_a_death_inside_getitems(tmp_path):
    got, loader = epochs(RandomAtOnce(Faults(tmp_path, {7: ["kill"]})), max_restarts=1)
    assert_same(got, undisturbed(RandomAtOnce, tmp_path))
    assert stats(loader).restarts == 1


class ChangedByEachCall(RandomAtOnce):
    """No rewinding brings either attribute back to what it was before a worker's first batch."""

    rng, calls = None, 0

    def __getitems__(self, indices):
        self.rng, self.calls = self.rng or random.Random(4), self.calls + 1
        return [(sample, self.rng.random(), self.calls) for sample in super().__getitems__(indices)]


@pytest.mark.parametrize(
    "options",
    [
        {"max_restarts": 1},
        {"max_restarts": 1, "persistent_workers": True},
        {"max_restarts": 1, "multiprocessing_context": "forkserver"},
        {"max_bad_samples": 1},
    ],
    ids=str,
)
def test_trying_each_sample_alone_leaves_no_trace(options, tmp_path):
    got, loader = epochs(ChangedByEachCall(Faults(tmp_path, {4: ["kill"]})), **options)
    persistent = "persistent_workers" in options
    assert_same(got, undisturbed(ChangedByEachCall, tmp_path, persistent_workers=persistent))
    assert (stats(loader).restarts, stats(loader).bad_samples) == (1, ())


@pytest.mark.parametrize(("options", "calls"), [({"max_restarts": 2}, 3), ({}, 2)], ids=str)
def test_a_batch_that_kills_only_as_a_whole_ends_the_epoch(options, calls, tmp_path):
    faults = Faults(tmp_path, {"whole": ["kill"] * 9})

    class KillsAsAWhole(Items):
        def __getitems__(self, indices):
            return faults.at("whole") if len(indices) > 1 else indices

    with pytest.raises(WorkerDiedError, match=r"sample indices \[0, 1\]"):
        list(make_loader(KillsAsAWhole(int, 2), 2, num_workers=1, max_bad_samples=1, **options))
    assert faults.loads("whole") == calls


@pytest.mark.parametrize("make", [Random, Stream])
@pytest.mark.parametrize("stop_after", [None, 2])
def test_a_persistent_worker_that_is_killed_between_epochs(make, stop_after, tmp_path):
    def run(kills, **options):
        torch.manual_seed(0)
        loader = make_loader(
            make(Faults(tmp_path)), 3, num_workers=2, persistent_workers=True, **options
        )
        for _ in range(3):
            yield list(itertools.islice(loader, stop_after))
            if kills:
                os.kill(pid := loader._iterator._workers[1].pid, signal.SIGKILL)
                wait_for(lambda pid=pid: not procfs.running(pid))

    assert_same(list(run(True, max_restarts=1)), list(run(False, transport="stock")))


def test_a_successor_sees_the_dataset_as_its_predecessor_did(tmp_path):
    inner = Random(Faults(tmp_path, {4: [None, "kill"]}))

    def change():
        inner.offset += 100

    got, _ = epochs(
        Subset(inner, range(24)), between=change, persistent_workers=True, max_restarts=1
    )
    assert_same(got, undisturbed(Random, tmp_path, persistent_workers=True))
    assert inner.offset == 200


def test_a_stream_that_is_not_deterministic_is_an_error(tmp_path):
    class Unsteady(Stream):
        def _sample(self, index):
            self.faults.at(self.count)
            self.count += 1
            return torch.full((3, 500), os.getpid())

    dataset = Unsteady(Faults(tmp_path, {9: ["kill"]}))
    dataset.count = 0
    with pytest.raises(ShmLoaderError, match="does not begin with the batches"):
        epochs(dataset, num_workers=1, prefetch_factor=1, max_restarts=1)


@pytest.mark.parametrize("make", [Random, RandomAtOnce, Stream])
def test_a_sample_that_kills_twice_is_not_tried_again(make, tmp_path):
    faults = Faults(tmp_path, {7: ["segfault"] * 9})
    with pytest.raises(WorkerDiedError, match="killed a worker twice") as raised:
        epochs(make(faults), max_restarts=9)
    assert (raised.value.index, faults.loads(7)) == (None if make is Stream else 7, 2)


@pytest.mark.parametrize("nth", [1, 2])
@pytest.mark.parametrize("place", [(pool, "allocate_segment"), (Successors, "start")])
def test_ctrl_c_while_a_worker_is_replaced_costs_no_restart(place, nth, tmp_path, monkeypatch):
    calls, usual = itertools.count(1), getattr(*place)

    def interrupted(*args):
        if next(calls) == nth:
            signal.raise_signal(signal.SIGINT)
        return usual(*args)

    dataset = RandomAtOnce(Faults(tmp_path, {1: ["kill"]}), 8)
    batches = iter(loader := make_loader(dataset, 4, num_workers=1, max_restarts=1))
    monkeypatch.setattr(*place, interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [batch[0][0].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert stats(loader).restarts == 1


def test_the_budget_is_for_each_epoch(tmp_path):
    faults = Faults(tmp_path, {1: ["kill"], 2: [None, "kill"]})
    _, loader = epochs(Random(faults), persistent_workers=True, max_restarts=1)
    assert stats(loader).restarts == 2
    loader = make_loader(
        Items(lambda _: 1, 4), num_workers=1, worker_init_fn=segfault, max_restarts=2
    )
    with pytest.raises(WorkerDiedError, match=r"(?s)start-up.*the 2 restarts that max_restarts"):
        list(loader)


def kill_many_times(ring_bytes):
    dataset = Patterns(300, MiB)
    loader = make_loader(
        dataset, 2, num_workers=2, max_restarts=99, persistent_workers=True, ring_bytes=ring_bytes
    )
    batches, kept, footprints = iter(loader), [], []
    for number, batch in enumerate(batches):
        assert dataset.check(batch)[0] == 2 * number
        if number % 6 == 5 and number < 140:
            # Its results then fill its share of the arena.
            time.sleep(0.02)
            batches._workers[number // 6 % 2].kill()
            kept = [*kept[:1], batch]
        if number in (29, 149):
            gc.collect()
            footprints.append(procfs.footprint()["descriptors"])
    assert [dataset.check(batch)[0] for batch in kept] == [10, 274]
    return stats(loader), footprints, len(multiprocessing.active_children())


@pytest.mark.parametrize("ring_bytes", [None, "16MiB"])
def test_kept_batches_stay_whole_and_a_dead_workers_blocks_come_back(ring_bytes):
    seen, (before, after), workers = run_fresh(kill_many_times, ring_bytes)
    assert (seen.restarts, seen.streamed, workers) == (23, 0, 2)
    assert seen.high_water_bytes <= 32 * MiB and after <= before + 2


def test_a_dead_workers_child_cannot_write_to_later_batches(tmp_path):
    go, done, faults = os.pipe(), os.pipe(), Faults(tmp_path, {0: ["kill"]})

    def make(index):
        if index == 0 and not faults.loads(0):
            block = shmloader.empty(MiB, torch.uint8)
            if os.fork() == 0:
                os.read(go[0], 1)
                block.fill_(255)
                os._exit(os.write(done[1], b"!"))
        faults.at(index)
        return pattern(index, MiB)

    batches = list(make_loader(Items(make, 4), num_workers=1, max_restarts=1))
    os.write(go[1], b"!")
    os.read(done[0], 1)
    assert_same([batch[0] for batch in batches], [pattern(index, MiB) for index in range(4)])


def through_a_context(dataset):
    return DataLoader(dataset, num_workers=1, multiprocessing_context=RingContext(max_restarts=1))


def through_install(dataset):
    shmloader.install(max_restarts=1)
    return DataLoader(dataset, num_workers=1)


@pytest.mark.parametrize("make", [through_a_context, through_install])
def test_other_ways_in(make, tmp_path, caplog):
    try:
        loader = make(Items(Faults(tmp_path, {2: ["kill"]}).at, 4))
        assert list(loader) == list(range(4))
        assert "restarts   1" in str(stats(loader))
    finally:
        shmloader.uninstall()
    [record] = caplog.records
    assert "SIGKILL while loading sample index 2" in record.getMessage()
    assert "rank 0, loader of Items with 4 samples: a worker has been" in record.getMessage()


@pytest.mark.parametrize("name", ["max_restarts", "max_bad_samples", "sample_timeout"])
@pytest.mark.parametrize("value", [-1, True, "many", float("nan")])
def test_a_bad_value_is_named(name, value):
    for make in (RingContext, shmloader.install, functools.partial(make_loader, [1])):
        with pytest.raises(ValueError, match=f"{name} must be .* but got {value!r}"):
            make(**{name: value})


def kill_worker(loader):
    os.kill(pid := loader._iterator._workers[0].pid, signal.SIGKILL)
    wait_for(lambda: not procfs.running(pid))


def test_an_abandoned_epoch_of_a_stream_is_not_checked():
    epoch = multiprocessing.RawValue("i")

    class Shared(IterableDataset):
        def __iter__(self):
            return iter(range(epoch.value, epoch.value + 9))

    loader = make_loader(Shared(), None, num_workers=1, persistent_workers=True, max_restarts=1)
    next(iter(loader)), kill_worker(loader)
    epoch.value = 100
    assert list(loader) == list(range(100, 109))


def test_a_sampler_may_change_what_it_has_yielded(tmp_path):
    def slices():
        order = np.arange(8)
        yield from order.reshape(4, 2)
        order[:] = 0

    dataset = Items(Faults(tmp_path, {7: ["kill"]}).at, 8)
    loader = make_loader(
        dataset, batch_sampler=slices(), num_workers=1, prefetch_factor=9, max_restarts=1
    )
    assert torch.cat(list(loader)).tolist() == list(range(8))


def test_a_successor_has_the_modes_and_the_plain_dataset_of_the_start(tmp_path):
    class Plain:
        scale, faults = 1, Faults(tmp_path, {3: ["kill"]})
        __len__ = lambda self: 6  # noqa: E731

        def __getitem__(self, index):
            return torch.ones(1, 1) @ torch.full((1, 1), float(self.faults.at(index) * self.scale))

    batches = iter(
        make_loader(Subset(inner := Plain(), range(6)), None, num_workers=1, max_restarts=1)
    )
    inner.scale = 100
    with torch.autocast("cpu"):
        assert_same(list(batches), [torch.full((1, 1), float(index)) for index in range(6)])


def test_a_task_that_views_a_large_tensor_is_kept_without_the_rest_of_it():
    order = torch.arange(100_000)
    kept, [part] = snapshot(order[:4]), snapshot([order[4]])
    order.zero_()
    assert (kept.tolist(), part) == ([0, 1, 2, 3], 4)
    assert (kept.untyped_storage().nbytes(), part.untyped_storage().nbytes()) == (32, 8)
    first, second = snapshot([(video := [], 0), (video, 1)])
    assert first[0] is second[0] is not video
    [(_, nested)] = snapshot([(224, {"at": order[5]})])
    assert nested["at"].untyped_storage().nbytes() == 8
