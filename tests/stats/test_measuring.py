"""What real loaders measure. A busy host only adds time, so a planted cost is a lower bound."""

import hashlib
import itertools
import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch
from support.data import Items, assert_same
from support.epochs import run_epochs
from support.faults import Faults
from support.fresh import run_fresh, wait_for
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

import shmloader
from shmloader import make_loader, stats
from shmloader._compat.driven import driver_of
from shmloader._compat.iterator import LoaderArguments
from shmloader._os import cores
from shmloader._stats.counters import Counters
from shmloader._stats.host import Host
from shmloader._stats.profile import Times
from shmloader._stats.stopwatch import Stopwatch


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def sleeping(index):
    return time.sleep(0.01) or index


def burning(index):
    return burn(0.01) or index


def record_of(loader):
    return Counters.of(loader).history.record()


def slow_collate(samples):
    return burn(0.03) or default_collate(samples)


def slow_sampler():
    for index in range(30):
        yield time.sleep(0.03) or index


class SlowToPickle:
    def __reduce__(self):
        return burn(0.03) or (int, ())


class SlowToUnpickle:
    def __reduce__(self):
        return burn, (0.03,)


class Sleeping(IterableDataset):
    def __iter__(self):
        return map(sleeping, range(80))


PLANTED = {
    "io": lambda: (Items(sleeping, 96), {"batch_size": 4}, "io_seconds"),
    "io, in a stream": lambda: (Sleeping(), {"batch_size": 4}, "io_seconds"),
    "cpu": lambda: (Items(burning, 96), {"batch_size": 4}, "cpu_seconds"),
    "collate": lambda: (range(30), {"collate_fn": slow_collate}, "collate_seconds"),
    "sampler": lambda: (range(30), {"sampler": slow_sampler()}, "sampler_seconds"),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", PLANTED)
@pytest.mark.needs("/proc")
def test_the_time_is_found_where_it_was_planted(name, workers):
    dataset, options, field = PLANTED[name]()
    result = run_epochs(make_loader(dataset, num_workers=workers, **options))
    assert getattr(result, field) > 0.6 and result.bottleneck, result


def test_a_slow_step():
    assert run_epochs(make_loader(range(6), num_workers=1), step_seconds=0.05).step_seconds >= 0.3


def on_one_core(workers):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return run_epochs(make_loader(Items(burning, 160), 2, num_workers=workers)), Host.now().cores


@pytest.mark.needs("/proc")
def test_waiting_for_a_core_is_not_io():
    result, usable = run_fresh(on_one_core, 8)
    assert usable == 1 and result.core_wait_seconds > result.cpu_seconds > 1.5, result
    assert result.core_wait_seconds > 4 * result.io_seconds, result


def looked_at(loader, condition):
    """The loader's record, once the trainer's occasional look at the workers has found that."""
    batches = iter(loader)
    wait_for(lambda: next(batches) is not None and condition(record_of(loader)), 90)
    return record_of(loader)


def bound_by_openmp():
    loader = make_loader(Items(burning, 10**6), num_workers=2)
    return looked_at(loader, lambda record: record.worker_cores).worker_cores, Host.now()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.needs("/proc")
def test_openmps_binding_is_noticed():
    worker_cores, host = run_fresh(bound_by_openmp, env={"OMP_PROC_BIND": "true"})
    assert worker_cores == 1 < host.cores and host.binding_variable == "OMP_PROC_BIND"


def hash_for_ever():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    data = bytes(1 << 22)
    while True:
        hashlib.sha256(data)  # Without the GIL, as in BLAS.


@pytest.mark.skipif(not cores.reports_waits(), reason="this host does not report waits for a core")
@pytest.mark.parametrize("threads", [0, 4])
def test_a_workers_busy_threads_are_counted(threads):
    def start_threads(_):
        for _ in range(threads):
            threading.Thread(target=hash_for_ever, daemon=True).start()

    loader = make_loader(Items(sleeping, 10**6), num_workers=1, worker_init_fn=start_threads)

    def is_counted(record):
        ran, queued, watched = (
            record.totals[f"threads_{it}"] for it in ("ran", "queued", "watched")
        )
        if threads:
            return queued > ran and ran + queued > 2 * watched > 0
        return 0 < ran + queued < 1.5 * watched

    assert is_counted(looked_at(loader, is_counted))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "max_bad_samples": 1}, {"batch_size": None}],
    ids=str,
)
def test_a_slow_sample_is_listed(options):
    keys = [("shard", number) for number in range(10, 18)]
    dataset = Subset(Items(lambda key: time.sleep(0.2 * (key == ("shard", 15))) or 0, 8), keys)
    slowest = run_epochs(make_loader(dataset, **{"batch_size": 2} | options)).slowest_samples
    assert {sample.index: sample.seconds for sample in slowest}[5] >= 0.2


@pytest.mark.parametrize(
    "index", [int, lambda n: (n, "left"), lambda n: f"{'folder/' * 20}{n}.png"]
)
def test_eight_samples_are_listed_and_the_slowest_is_first(index):
    indices = [index(number) for number in range(20)]
    slowest = run_epochs(
        make_loader(Items(sleeping, 20), sampler=indices, num_workers=1)
    ).slowest_samples
    times = [sample.seconds for sample in slowest]
    assert len(times) == 8 and times == sorted(times, reverse=True) and times[-1] >= 0.01
    shown = [f"...{it[-45:]}" if isinstance(it, str) else it for it in indices]
    assert {sample.index for sample in slowest} <= set(shown)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("indices", "first"),
    [
        (range(12, 18), (12, 13, 14, 15)),
        (np.arange(2), (0, 1)),
        (
            [f"images/train/{name}.png" for name in "abcde"],
            ("images/train/a.png", "images/train/b.png"),
        ),
    ],
)
def test_a_slow_call_for_many_samples_is_listed_by_its_first_indices(indices, first, workers):
    result = run_epochs(
        make_loader(Drawing(sleeping, 60), batch_sampler=[indices], num_workers=workers)
    )
    assert [sample.index for sample in result.slowest_samples] == [first]
    assert f"slowest    the batch that starts with {repr(first)[1:-1]} (" in str(result)


@pytest.mark.parametrize("hangs", [(0,), (5, 13)])
def test_time_lost_to_timeouts_is_counted_and_their_samples_are_listed(hangs, tmp_path):
    faults = Faults(tmp_path, {index: ["hang"] for index in hangs})
    began = time.perf_counter()
    loader = make_loader(Items(faults.at, 16), 2, num_workers=1, sample_timeout=2, max_restarts=9)
    result = run_epochs(loader)
    assert 2 * len(hangs) <= result.scalars()["lost_seconds"] <= time.perf_counter() - began
    assert {(index, 2) for index in hangs} <= {
        (it.index, it.seconds) for it in result.slowest_samples
    }
    assert "lost to timeouts and restarts" in str(result)
    assert record_of(loader).totals["timeouts"] == result.restarts >= len(hangs)
    # Only the first worker's start is start-up, so the hang lies outside it.
    assert result.startup_seconds + 2 * len(hangs) <= time.perf_counter() - began


def test_a_successors_start_is_lost_time(tmp_path):
    dataset = Items(Faults(tmp_path, {3: ["kill"]}).at, 8)
    options = {"max_restarts": 1, "worker_init_fn": lambda _: time.sleep(0.3)}
    assert (
        run_epochs(make_loader(dataset, num_workers=1, **options)).scalars()["lost_seconds"] >= 0.3
    )


def test_waiting_for_a_slow_start_is_start_up():
    """The worker's start lasts until the trainer has waited for it through a whole sleep."""
    is_waited_for = multiprocessing.Event()
    loader = make_loader(range(6), num_workers=1, worker_init_fn=lambda _: is_waited_for.wait())
    batches = iter(loader)
    driver_of(batches)._check = after_two_calls(driver_of(batches)._check, is_waited_for.set)
    before = stats(loader)
    assert len(list(batches)) == 6
    assert stats(loader, since=before).startup_seconds >= 0.2


def after_two_calls(function, then):
    calls = itertools.count(1)
    return lambda: function() or (next(calls) == 2 and then())


@pytest.mark.parametrize(("firsts", "startup"), [((0.5, 0.6), 0.49), ((0.01, 0.6), 0)])
def test_what_every_worker_opens_on_first_use_is_start_up(firsts, startup):
    watch = Stopwatch(LoaderArguments(2), Given)
    for worker, first in enumerate(firsts):
        watch.add(Given(first), worker)
    watch.note_wait(10, 11)
    times = Times.of(watch.totals())
    assert (times.startup, times.waiting) == pytest.approx((startup, 1 - startup))


class Given:
    """A worker that has loaded its first task, and then 19 of 10 ms."""

    ready_at, tasks, shares, collate, sending = 1, 20, 0, 0, 0

    def __init__(self, first):
        self.first_samples, self.samples = first, first + 0.19

    def timing(self):
        return self

    def probed(self):
        return 6 * [0]


def test_pickling_and_unpickling_are_timed():
    batch = SlowToPickle(), SlowToUnpickle()
    result = run_epochs(loader := make_loader(Items(lambda _: batch, 10), None, num_workers=1))
    assert result.sending_seconds >= 0.3 and record_of(loader).totals["receiving"] >= 0.3


def test_one_batch_is_too_little_to_tell():
    result = run_epochs(make_loader(Items(sleeping, 8), 8, num_workers=1))
    assert (result.bottleneck, result.batches) == (None, 1) and "too briefly" in result.verdict


def test_the_verdicts_record_begins_again_as_the_settings_change():
    run_epochs(loader := make_loader(range(10)), epochs=2)
    loader.num_workers = 2
    assert run_epochs(loader).steps == 30
    record = record_of(loader)
    assert (record.arguments.workers, record.latest["batches"], len(record.tasks)) == (2, 10, 10)


class Drawing(Items):
    def __getitems__(self, indices):
        return [(type(indices).__name__, torch.rand(1), self[index]) for index in indices]


@pytest.mark.parametrize("dataset", [Items(lambda i: (i, torch.rand(5000)), 9), Drawing(int, 9)])
def test_with_no_workers_the_batches_are_stocks(dataset):
    torch.manual_seed(0)
    expected = list(DataLoader(dataset, 2, shuffle=True))
    usual = DataLoader.__iter__
    shmloader.install()
    try:
        torch.manual_seed(0)
        assert_same(list(loader := DataLoader(dataset, 2, shuffle=True)), expected)
    finally:
        shmloader.uninstall()
    assert DataLoader.__iter__ is usual
    assert (stats(loader).steps, stats(loader).transport, stats(loader).batches) == (5, "stock", 0)
