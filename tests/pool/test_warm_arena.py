"""An iterator that has ended leaves its arena to the next one, for a moment."""

import errno
import itertools
import os
import signal
import time

import numpy as np
import pytest
import torch
from support import hosts, procfs
from support.data import Items, KiB, MiB, Patterns, pattern
from support.fresh import run_fresh, wait_for

import shmloader
from shmloader import WorkerDiedError, make_loader, stats

BATCH = 4 * MiB


def loader_of(batches=8, size=BATCH, **options):
    return make_loader(Patterns(batches, size), **{"num_workers": 2} | options)


def arena_of(batches):
    return os.fstat(batches._workers[0].handle.endpoint.arena().fileno()).st_ino


def epoch(loader, stop_after=None):
    """Checks the batches. Returns the arena that they came through."""
    batches = iter(loader)
    arena = arena_of(batches)
    seen = [loader.dataset.check(batch)[0] for batch in itertools.islice(batches, stop_after)]
    assert seen == list(range(stop_after or len(loader)))
    return arena


def shared_bytes():
    return procfs.allocated_bytes(procfs.segment_files())


def arenas_of_a_job(method, punches_holes):
    if not punches_holes:
        hosts.deny("madvise", error=errno.ENOSYS)
    training = loader_of(num_workers=3, multiprocessing_context=method)
    validation = loader_of(size=2 * BATCH, prefetch_factor=1, multiprocessing_context=method)
    return [epoch(training), epoch(validation), epoch(training, stop_after=3), epoch(training)]


@pytest.mark.parametrize(("method", "holes"), [("fork", True), ("fork", False), ("spawn", True)])
def test_a_jobs_loaders_use_one_arena_even_after_a_break(method, holes):
    assert len(set(run_fresh(arenas_of_a_job, method, holes))) == 1


def memory_after_a_slow_loop():
    loader = loader_of(4, 8 * MiB)
    batches = iter(loader)
    wait_for(lambda: shared_bytes() > 32 * MiB)
    for _ in batches:
        time.sleep(0.05)  # The workers rest meanwhile.
    del _
    return shared_bytes()


def test_the_last_batches_of_a_slow_loop_leave_their_memory():
    assert run_fresh(memory_after_a_slow_loop) >= 32 * MiB


@pytest.mark.parametrize("collate", [None, lambda samples: samples[0][0].numpy().copy()])
def test_kept_batches_stay_whole_while_later_epochs_use_the_arena(collate):
    loader, kept, arenas = loader_of(collate_fn=collate), [], set()
    for number in range(6):
        batches = iter(loader)
        arenas.add(arena_of(batches))
        kept += [(index, batch) for index, batch in enumerate(batches) if index == number]
        del kept[: number == 3]
    for index, batch in kept:
        got = batch if collate else batch[0][0].numpy()
        assert np.array_equal(got, pattern(index, BATCH))
    assert len(arenas) < 6


def test_stats_leave_out_what_an_earlier_loader_left():
    first, second = loader_of(size=2 * BATCH), loader_of(size=64 * KiB)
    *_, kept = (batch for batch in first)
    del _
    epoch(second)
    assert 64 * KiB <= stats(second).high_water_bytes <= 6 * 64 * KiB
    assert stats(second).segment_bytes < 2 * MiB
    assert first.dataset.check(kept) == [7]


def left_when_idle():
    epoch(loader_of(size=KiB))
    before = procfs.footprint()
    epoch(loader_of())
    return shared_bytes(), wait_for(lambda: procfs.footprint() == before, 10)


def test_an_arena_that_nobody_takes_goes_with_its_thread():
    warm, gone = run_fresh(left_when_idle)
    assert warm >= 2 * BATCH and gone


def left_once_the_trainer_grows():
    epoch(loader_of())
    ended = time.monotonic()
    warm, checkpoint = shared_bytes(), []
    while procfs.segment_files() and len(checkpoint) < 1024:
        checkpoint.append(torch.ones(MiB, dtype=torch.uint8))
        time.sleep(0.001 if time.monotonic() < ended + 0.5 else 0)
    return warm, len(checkpoint) * MiB


def test_the_arena_makes_way_for_a_checkpoint():
    warm, grown = run_fresh(left_once_the_trainer_grows)
    assert warm and grown < 200 * MiB


def left_during_a_slow_first_batch():
    epoch(loader_of(size=4 * BATCH))
    trainer, warm = os.getpid(), shared_bytes()

    def warm_memory_goes(_):
        return wait_for(lambda: procfs.allocated_bytes(procfs.segment_files(trainer)) < warm)

    return list(make_loader(Items(warm_memory_goes, 1), num_workers=1))


def test_a_loader_that_is_slow_to_start_does_not_keep_the_memory():
    assert run_fresh(left_during_a_slow_first_batch) == [True]


def left_in_a_child():
    epoch(loader_of())
    if (pid := os.fork()) == 0:
        os._exit(shared_bytes() > 0)
    return os.waitpid(pid, 0)[1]


def test_a_forked_child_keeps_none_of_it():
    assert run_fresh(left_in_a_child) == 0


def arrays_left_in_the_arena():
    loader = loader_of(4, collate_fn=lambda samples: samples[0][0].numpy().copy(), num_workers=1)
    kept = [list(loader)[-1] for _ in range(12)]
    return sum(map(in_any_mapping, kept))


def in_any_mapping(array):
    return any(start <= array.ctypes.data < end for start, end in procfs.segment_mappings())


@pytest.mark.needs("copy-on-write segments")
def test_arrays_of_only_eight_epochs_stay_in_the_arena():
    assert 0 < run_fresh(arrays_left_in_the_arena) <= 8


def left_at_once():
    epoch(loader_of())
    return shared_bytes()


@pytest.mark.needs("/proc")
def test_nothing_stays_warm_when_memory_is_short(tmp_path):
    wrapper = hosts.with_memory_limit(tmp_path, 512 * MiB, 470 * MiB)
    assert run_fresh(left_at_once, wrapper=wrapper) == 0


def test_the_arena_of_a_killed_worker_is_not_used_again():
    loader = loader_of(100)
    batches = iter(loader)
    spoiled = arena_of(batches)
    next(batches)
    os.kill(batches._workers[0].pid, signal.SIGKILL)
    with pytest.raises(WorkerDiedError):
        list(batches)
    batches._shutdown_workers()
    assert epoch(loader, stop_after=8) != spoiled


def with_a_helper_that_outlives_its_worker():
    go, done = os.pipe(), os.pipe()
    kept = []

    def make(index):
        if index == 0:
            kept.append(shmloader.empty(BATCH, torch.uint8))
            if os.fork() == 0:
                os.read(go[0], 1)
                kept[0].fill_(255)
                os.write(done[1], b"!")
                os._exit(0)
        return pattern(index, BATCH)

    list(make_loader(Items(make, 8), num_workers=1))
    batches = list(loader_of())
    os.write(go[1], b"!")
    os.read(done[0], 1)
    Patterns(8, BATCH).check_epoch(batches)
    return True


def test_a_workers_child_cannot_write_to_a_later_epochs_batches():
    assert run_fresh(with_a_helper_that_outlives_its_worker)


def arenas_across_a_fork():
    loader = loader_of()
    warm = epoch(loader)
    if (pid := os.fork()) == 0:
        os._exit(epoch(loader) == warm)
    epoch(loader)
    return os.waitpid(pid, 0)[1]


def test_a_forked_trainer_makes_an_arena_of_its_own():
    assert run_fresh(arenas_across_a_fork) == 0


def test_a_fixed_ring_has_its_own_size():
    epoch(loader_of())
    fixed = loader_of(ring_bytes=16 * MiB)
    epoch(fixed)
    assert stats(fixed).segment_bytes == 32 * MiB
