"""Each bottleneck, planted. Sleeps and CPU time decide, by a margin that a busy host keeps."""

import functools
import os
import re
import time

import numpy as np
import pytest
import torch
from support.data import Items, MiB, assert_same
from support.fresh import run_fresh
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

import shmloader
from shmloader import make_loader, stats


def run(loader, step=0.0, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step)
    return stats(loader)


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def sleeping(index):
    return time.sleep(0.01) or index


def burning(index):
    return burn(0.01) or index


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
    result = run(make_loader(dataset, num_workers=workers, **options))
    assert result.bottleneck == name.partition(",")[0], result
    assert getattr(result, field) > 0.6, result
    assert re.search(r"expect about [\d.]+x the speed\.$", result.verdict)
    if name != "io" and "stream" not in name:
        assert result.io_seconds < 0.2, result


def test_io_asks_for_more_workers_than_cores():
    result = run(make_loader(Items(sleeping, 400), 4, num_workers=4, persistent_workers=True))
    assert int(re.search(r"Raise num_workers to (\d+)", result.verdict)[1]) > 4


def on_one_core(workers):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return run(make_loader(Items(burning, 160), 2, num_workers=workers))


@pytest.mark.needs("/proc")
def test_waiting_for_a_core_is_not_io():
    result = run_fresh(on_one_core, 8)
    assert result.bottleneck == "cpu" and "this rank has 1 core" in result.verdict, result
    assert result.core_wait_seconds > result.cpu_seconds > 4 * result.io_seconds


def bound_by_openmp():
    return run(make_loader(Items(burning, 120), 2, num_workers=2)).verdict


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.needs("/proc")
def test_openmps_binding_is_noticed():
    verdict = run_fresh(bound_by_openmp, env={"OMP_PROC_BIND": "true"})
    assert "OMP_PROC_BIND has bound all of them to 1 core" in verdict
    assert "Unset OMP_PROC_BIND" in verdict


def test_a_slow_step():
    result = run(make_loader(range(12), num_workers=1), step=0.2)
    assert result.bottleneck == "training" and "num_workers" not in result.verdict
    assert result.step_seconds >= 2.4 > 10 * result.batch_wait_seconds


def test_bursts_ask_for_prefetch_and_not_for_workers():
    loader = make_loader(Items(sleeping, 96), num_workers=1)
    for number, _ in enumerate(loader):
        time.sleep(0.3 * (number % 16 == 15))
    result = stats(loader)
    assert result.bottleneck == "training" and "Raise prefetch_factor" in result.verdict, result


def test_a_few_slow_samples_ask_for_prefetch():
    seconds = np.where(np.random.default_rng(0).random(480) < 0.05, 0.15, 0.003)
    result = run(make_loader(Items(lambda i: time.sleep(seconds[i]) or i, 480), 2, num_workers=4))
    assert result.bottleneck == "straggler" and "Raise prefetch_factor" in result.verdict, result
    assert all(seconds[sample.index] == 0.15 <= sample.seconds for sample in result.slowest_samples)
    times = [sample.seconds for sample in result.slowest_samples]
    assert len(times) == 8 and times == sorted(times, reverse=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "max_bad_samples": 1}, {"batch_size": None}],
    ids=str,
)
def test_one_slow_sample_is_named(options):
    keys = [("shard", number) for number in range(40)]
    dataset = Subset(Items(lambda key: time.sleep(key == ("shard", 17)) or 0, 40), keys)
    result = run(make_loader(dataset, **{"batch_size": 2} | options))
    assert result.bottleneck == "straggler" and "index 17" in result.verdict, result
    assert result.slowest_samples[0].index == 17 and result.slowest_samples[0].seconds >= 1


@pytest.mark.parametrize("persistent", [False, True])
def test_a_slow_start(persistent):
    options = {"worker_init_fn": lambda n: time.sleep(0.6 * n), "persistent_workers": persistent}
    result = run(make_loader(range(6), num_workers=2, **options))
    assert result.bottleneck == "startup" and result.startup_seconds > 0.5, result
    assert ("persistent_workers=True" in result.verdict) is not persistent


@pytest.mark.filterwarnings("ignore:shmloader:RuntimeWarning")
@pytest.mark.parametrize(
    ("slow", "size", "advice"),
    [
        (SlowToPickle, 8, "Python objects"),
        (SlowToUnpickle, 8, "Python objects"),
        (SlowToPickle, 2 * MiB, "ring_bytes"),
    ],
)
def test_slow_transport_is_named_with_its_remedy(slow, size, advice):
    batch = slow(), torch.zeros(size, dtype=torch.uint8)
    result = run(make_loader(Items(lambda _: batch, 30), None, num_workers=1, ring_bytes="1MiB"))
    assert result.bottleneck == "transport" and advice in result.verdict, result


def test_a_file_that_each_worker_opens_on_first_use_is_start_up():
    open_once = functools.cache(lambda: time.sleep(0.5))
    result = run(make_loader(Items(lambda index: open_once() or index, 40), num_workers=2))
    assert result.bottleneck == "startup" and "persistent_workers=True" in result.verdict, result


def test_a_collate_that_waits_gains_from_more_workers():
    result = run(make_loader(range(60), num_workers=2, collate_fn=lambda _: time.sleep(0.03) or 0))
    assert result.bottleneck == "collate" and "Raise num_workers" in result.verdict, result


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_call_for_many_samples_is_listed_by_its_first_indices(workers):
    dataset = Drawing(lambda index: time.sleep(0.3 * (index == 13)) or 0, 60)
    assert run(make_loader(dataset, 6, num_workers=workers)).slowest_samples[0].index == (
        12,
        13,
        14,
        15,
        "...",
    )


def test_one_batch_is_too_little_to_tell():
    result = run(make_loader(Items(sleeping, 8), 8, num_workers=1))
    assert (result.bottleneck, result.batches) == (None, 1) and "too briefly" in result.verdict


def test_advice_follows_a_change_of_settings():
    loader = make_loader(Items(sleeping, 40))
    assert run(loader).bottleneck == "io"
    loader.num_workers = 2
    result = run(loader, step=0.05)
    assert result.bottleneck == "training" and result.io_seconds > 0.6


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
