"""How much a loader holds while it runs, and what it leaves when it ends."""

import errno
import gc
import itertools
import multiprocessing
import os
import time
import warnings

import pytest
import torch
from support import hosts, procfs
from support.data import Items, KiB, MiB, Patterns, pattern
from support.fresh import run_fresh, wait_for
from support.pinning import pretend_accelerator

from shmloader import make_loader, stats


@pytest.mark.parametrize("prefetch", [1, 2, 4])
def test_steady_state_holds_only_the_batches_on_their_way_and_two_more(prefetch):
    for batches in (30, 300):
        loader = make_loader(Patterns(batches, MiB), num_workers=2, prefetch_factor=prefetch)
        for _ in loader:
            time.sleep(0.001)
        assert stats(loader).high_water_bytes <= (2 * prefetch + 2) * MiB
        # The rings and the arena's table take the rest.
        assert stats(loader).segment_bytes <= (2 * prefetch + 2 + 1.5) * MiB
        assert stats(loader).zero_copy == batches


with_and_without_holes = pytest.mark.parametrize(
    "punches_holes",
    [
        pytest.param(True, marks=pytest.mark.needs("hole punching")),
        pytest.param(False, marks=pytest.mark.needs("memfd")),
    ],
)


def test_batches_of_varying_size_do_not_fragment_the_arena():
    loader = make_loader(
        Items(lambda i: pattern(i, (50 + i * 37 % 950) * KiB), 2000), num_workers=1
    )
    assert sum(1 for _ in loader) == 2000
    assert stats(loader).segment_bytes <= 7 * MiB


def idle_cpu(pin):
    if pin:
        pretend_accelerator()
    batches = iter(make_loader(Patterns(100), 4, num_workers=2, pin_memory=pin))
    next(batches)
    pids = [os.getpid(), *(worker.pid for worker in batches._workers)]
    time.sleep(0.5)
    before = sum(map(procfs.cpu_seconds, pids))
    time.sleep(1.5)
    return sum(map(procfs.cpu_seconds, pids)) - before


@pytest.mark.parametrize("pin", [False, True])
def test_an_idle_loader_uses_no_cpu(pin):
    assert run_fresh(idle_cpu, pin) <= 0.03


def test_closing_gives_back_all_but_the_kept_bytes():
    dataset = Patterns(20, 2 * MiB)
    before = set(procfs.segment_files())
    batches = iter(make_loader(dataset, num_workers=1, ring_bytes="64MiB"))
    path = max(set(procfs.segment_files()) - before, key=os.path.getsize)
    with open(path, "rb") as segment:
        kept = [batch for index, batch in enumerate(batches) if index in (3, 11)]
        header = os.sysconf("SC_PAGESIZE")
        assert procfs.allocated_bytes([segment.fileno()]) == 4 * MiB + header
        assert [dataset.check(batch) for batch in kept] == [[3], [11]]
        kept.pop()
        assert procfs.allocated_bytes([segment.fileno()]) == 2 * MiB + header
        assert dataset.check(kept[0]) == [3]


def two_hundred_epochs(persistent):
    dataset = Patterns(32)
    loader = make_loader(dataset, 4, num_workers=2, persistent_workers=persistent)
    marks = []
    for epoch in range(200):
        for batch in itertools.islice(loader, epoch % 10):
            dataset.check(batch)
        if epoch in (39, 199):
            del batch
            gc.collect()
            segments = procfs.allocated_bytes(procfs.segment_files())
            marks.append((procfs.footprint(), procfs.status("RssAnon") * KiB, segments))
    return marks


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_two_hundred_epochs_leave_everything_flat(persistent):
    (footprint, heap, segments), last = run_fresh(two_hundred_epochs, persistent)
    assert last[0] == footprint
    assert last[1] - heap < MiB
    assert last[2] - segments <= 512 * KiB
    assert persistent or last[0]["segment mappings"] == last[2] == 0


class Counted(Patterns):
    def __init__(self, length, size):
        super().__init__(length, size)
        self.loaded = multiprocessing.RawArray("b", length)

    def __getitem__(self, index):
        self.loaded[index] = 1
        return super().__getitem__(index)


def under_a_tight_limit(pin=False):
    """The warnings, the stats, and the most batches that were loaded ahead of a slow trainer."""
    if pin:
        pretend_accelerator()
    dataset = Counted(4 * 16, 4 * MiB)
    loader = make_loader(dataset, 4, num_workers=2, prefetch_factor=6, pin_memory=pin)
    ahead = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number, batch in enumerate(loader):
            assert dataset.check(batch)[0] == 4 * number
            if number in (0, 3):
                time.sleep(1)
            ahead = max(ahead, sum(dataset.loaded) // 4 - number - 1)
        dataset.check_epoch(loader)
    return [str(w.message) for w in caught if "shmloader" in str(w.message)], stats(loader), ahead


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.needs("/proc")
def test_short_memory_loads_less_ahead_and_warns_once_with_the_numbers(tmp_path, pin):
    wrapper = hosts.with_memory_limit(tmp_path, 512 * MiB, 470 * MiB)
    [warning], seen, ahead = run_fresh(under_a_tight_limit, pin, wrapper=wrapper)
    assert "loading fewer batches ahead" in warning
    assert "a batch takes 16 MiB" in warning
    assert "memory limit of 512 MiB leaves 10 MiB" in warning
    assert seen.zero_copy == 32
    assert ahead < 12


@pytest.mark.needs("/proc")
def test_room_is_left_for_the_other_ranks(tmp_path):
    wrapper = hosts.with_memory_limit(tmp_path, 512 * MiB, 400 * MiB)
    caught, seen, _ = run_fresh(under_a_tight_limit, wrapper=wrapper)
    assert (caught, seen.zero_copy) == ([], 32)
    [warning], *_ = run_fresh(under_a_tight_limit, wrapper=wrapper, env={"LOCAL_WORLD_SIZE": "8"})
    assert "leaves 80 MiB for 8 ranks" in warning


def slow_sample_with_a_timeout():
    def make(index):
        time.sleep(1.5 if index == 5 else 0)
        return pattern(index, 2 * MiB)

    seen = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in make_loader(Items(make, 8), num_workers=2, timeout=1):
            seen.append(batch[0, 0] // 7919)
            time.sleep(0.6)
    assert seen == list(range(8))
    return sum("shmloader" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("free", "warned"), [(1000 * MiB, 0), (MiB, 1)])
@pytest.mark.needs("/proc")
def test_only_a_real_shortage_holds_workers_back_and_that_is_no_timeout(tmp_path, free, warned):
    wrapper = hosts.with_memory_limit(tmp_path, 32768 * MiB, 32768 * MiB - free)
    assert run_fresh(slow_sample_with_a_timeout, wrapper=wrapper) == warned


def shared_bytes():
    return procfs.allocated_bytes(procfs.segment_files())


def with_two_huge_samples(punches_holes):
    if not punches_holes:
        hosts.deny("madvise", error=errno.ENOSYS)
    dataset = Items(lambda i: pattern(i, 40 * MiB if i in (5, 6) else 64 * KiB), 400)
    loader = make_loader(dataset, num_workers=2, persistent_workers=True)
    for index, batch in enumerate(loader):
        assert batch[0, 0] == pattern(index, 4)
        if index == 200:
            assert shared_bytes() < 40 * MiB
    del batch
    # The reserve passes to the next loader. What stays is the rings and the arena's table.
    assert list(make_loader([1], num_workers=1)) == [1]
    return wait_for(lambda: shared_bytes() < 1.5 * MiB)


@with_and_without_holes
def test_a_huge_batchs_memory_goes_back_soon_and_the_rest_when_idle(punches_holes):
    assert run_fresh(with_two_huge_samples, punches_holes)


def heap_of_an_idle_worker():
    loader = make_loader(Patterns(128, MiB), 32, num_workers=1, persistent_workers=True)
    assert sum(1 for _ in loader) == 4
    pid = loader._iterator._workers[0].pid
    return wait_for(lambda: procfs.status("RssAnon", pid) < procfs.status("RssAnon") + 8 * KiB)


def test_an_idle_worker_gives_back_its_heap():
    assert run_fresh(heap_of_an_idle_worker)


def keep_labels(punches_holes):
    if not punches_holes:
        hosts.deny("madvise", "fallocate", error=errno.ENOSYS)
    dataset = Items(lambda i: (pattern(i, 4 * MiB), pattern(i, 8 * KiB)), 16)
    kept = [[labels for _, labels in make_loader(dataset, 4, num_workers=2)][1] for _ in range(6)]
    assert all(torch.equal(labels[0], pattern(4, 8 * KiB)) for labels in kept)
    wait_for(lambda: not procfs.segment_files())  # The arena stays warm for a moment.
    return sum(end - start for start, end in procfs.segment_mappings())


@with_and_without_holes
def test_a_kept_tensor_holds_only_its_own_addresses(punches_holes):
    assert run_fresh(keep_labels, punches_holes) == (6 * 32 * KiB if punches_holes else 0)


def test_repeated_strings_stay_one_object():
    words = [f"word {number}" for number in range(50)]
    [batch] = make_loader([words[i % 50] for i in range(5000)], 5000, num_workers=1)
    assert batch == words * 100
    assert len(set(map(id, batch))) == 50


def page_faults_per_batch():
    def make(index):
        return pattern(index, 512 * KiB)

    batches = iter(make_loader(Items(make, 32 * 40), 32, num_workers=1))
    [worker] = batches._workers

    def faults():
        with open(f"/proc/{worker.pid}/stat") as stat:
            return int(stat.read().rpartition(")")[2].split()[7])

    for _ in range(15):
        next(batches)
    before = faults()
    for _ in range(20):
        next(batches)
    return (faults() - before) / 20


def test_a_worker_reuses_the_memory_of_its_samples():
    assert run_fresh(page_faults_per_batch) < 500


def test_nothing_is_left_open_after_an_epoch():
    gc.collect()
    before = procfs.footprint()
    Patterns(8).check_epoch(make_loader(Patterns(8), 4, num_workers=2))
    assert wait_for(lambda: all(n <= before[name] for name, n in procfs.footprint().items()))
