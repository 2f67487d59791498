"""SharedCache among processes: workers, deaths, limits, and the life of its memory."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from support import procfs
from support.data import Items, KiB, MiB, assert_same, pattern
from support.fresh import Fresh, environment, run_fresh, wait_for
from support.hosts import limit, with_dev_shm, with_memory_limit
from torch.utils.data import DataLoader

from shmloader import SharedCache, make_loader

FORK = multiprocessing.get_context("fork")


class Augmented(torch.utils.data.Dataset):
    def __init__(self, is_cached):
        self.load = SharedCache(self.decode, "8MiB") if is_cached else self.decode

    def decode(self, path):
        return pattern(int(path.stem), 20 * KiB)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.load(Path(f"{index}.jpg")).add_(random.randrange(1000))


def two_epochs(dataset, method):
    options = {"multiprocessing_context": method, "generator": torch.Generator().manual_seed(0)}
    loader = make_loader(dataset, 3, shuffle=True, num_workers=2, **options)
    return [list(loader), list(loader)]


def check_every_start_method():
    expected = two_epochs(Augmented(False), "fork")
    for method in ("fork", "spawn", "forkserver"):
        dataset = Augmented(True)
        dataset[0]
        assert_same(two_epochs(dataset, method), expected)
        dataset[11]
        assert dataset.load.cache_info()[:3] == (14, 12, 12)


@pytest.mark.needs("memfd")
def test_one_store_serves_every_epochs_workers_with_no_dev_shm():
    run_fresh(check_every_start_method, wrapper=with_dev_shm("ro"))


def test_it_serves_stocks_workers_too(start_method):

    dataset = Augmented(True)
    dataset[0]
    list(DataLoader(dataset, 3, num_workers=1, multiprocessing_context=start_method))
    dataset[11]
    assert dataset.load.cache_info()[:3] == (2, 12, 12)


def test_two_workers_that_miss_at_once_both_get_the_value():
    both = FORK.Barrier(2)

    def decode(index):
        both.wait(60)
        return pattern(index, MiB)

    cache = SharedCache(decode, "64MiB")
    dataset = Items(lambda index: cache(index // 2), 20)
    for _ in range(2):
        got = list(make_loader(dataset, None, num_workers=2, multiprocessing_context="fork"))
        assert_same(got, [pattern(index // 2, MiB) for index in range(20)])
    assert cache.cache_info()[:3] == (20, 20, 10)


def sized(index):
    return pattern(index, 4 + index % 5 * 100 * KiB)


def test_killed_and_stopped_writers_spoil_nothing_and_block_nobody():
    cache = SharedCache(sized, "1GiB")

    def write():
        for index in itertools.count(cache.cache_info().items):
            cache(index)

    writers = []
    try:
        for ending in [signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP] * 5:
            before = cache.cache_info().items
            writers.append(FORK.Process(target=write))
            writers[-1].start()
            wait_for(lambda before=before: cache.cache_info().items > before)
            os.kill(writers[-1].pid, ending)
        count = cache.cache_info().items + 20
        for index in [*range(count)] * 2:
            assert torch.equal(cache(index), sized(index))
        assert cache.cache_info().hits >= 2 * count - 20
    finally:
        for writer in writers:
            writer.kill()
            writer.join()


def test_the_warning_about_a_draw_comes_once_for_all_workers(capfd):
    cache = SharedCache(lambda _: random.random(), "1MiB")
    loader = make_loader(Items(cache, 8), None, num_workers=2, multiprocessing_context="fork")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # The warning is then printed.
        assert len({*loader, *loader}) == 16
    assert capfd.readouterr().err.count("draws from the global generator") == 1


def fill_and_drop():
    before = procfs.footprint()
    cache = SharedCache(pattern, "1TiB")
    empty = procfs.allocated_bytes(procfs.segment_files())
    for index in range(100):
        cache(index, 200 * KiB)
    full = procfs.allocated_bytes(procfs.segment_files())
    gc.disable()
    del cache
    assert not procfs.segment_files()
    wait_for(lambda: procfs.footprint() == before)  # /proc may still list a thread that has ended.
    return empty, full


def test_it_takes_what_its_contents_do_until_its_last_reference_goes():
    empty, full = run_fresh(fill_and_drop)
    assert empty <= 64 * KiB and 1 < full / (100 * 200 * KiB) < 1.01


def test_a_forked_child_can_drop_it():
    caches = [SharedCache(abs, "1MiB")]
    child = FORK.Process(target=lambda: caches.pop()(-1))
    child.start()
    child.join()
    assert (child.exitcode, caches[0](-1), caches[0].cache_info().hits) == (0, 1, 1)


def train_for_ever():
    dataset = Augmented(True)
    loader = make_loader(dataset, 3, num_workers=2, persistent_workers=True)
    list(loader)
    print("workers", *(it.pid for it in multiprocessing.active_children()))
    threading.Event().wait()


@pytest.mark.needs("memfd")
def test_nothing_holds_its_memory_after_kill_9():
    with Fresh(train_for_ever) as trainer:
        holders = [trainer.process.pid, *map(int, trainer.line("workers").split())]
        # A file with no name goes with the last process that has it open.
        links = {os.stat(it).st_nlink for pid in holders for it in procfs.segment_files(pid)}
        assert (len(holders), links) == (3, {0})
        trainer.process.kill()
        wait_for(lambda: not any(map(procfs.running, holders)))


def check_epoch(cache, count):
    for index in range(count):
        assert torch.equal(cache(index, MiB), pattern(index, MiB))
    return cache.cache_info()


def under_a_limit(folder):
    def use(size):
        (folder / "new").write_text(str(size))
        (folder / "new").replace(folder / "memory.current")

    warnings.simplefilter("always")
    cache = SharedCache(pattern, "1GiB")
    room = 1024 * MiB - 1024 * MiB // 20
    use(room - 512 * MiB)
    assert check_epoch(cache, 20).items == 20

    use(room - 200 * MiB)
    stopped = check_epoch(cache, 60).items
    assert 20 <= stopped < 60
    use(0)
    assert check_epoch(cache, 60).items == stopped

    files = procfs.segment_files()
    use(room - 100 * MiB)
    wait_for(lambda: procfs.allocated_bytes(files) < MiB)
    after = check_epoch(cache, 60)
    assert after.items == 0 and after.bytes < MiB


@pytest.mark.needs("memfd", "hole punching")
def test_it_stops_before_memory_runs_short_and_gives_back_if_it_does(tmp_path):
    wrapper = with_memory_limit(tmp_path, 1024 * MiB, 0)
    with Fresh(under_a_limit, tmp_path, wrapper=wrapper) as job:
        job.result()
        assert job.output.count("stops growing at") == 1, job.output
        assert job.output.count("has given memory back") == 1, job.output
        assert "the container's memory limit of 1 GiB leaves 200 MiB" in job.output


WITHOUT_THE_MODULE = """
import sys
sys.modules["shmloader._core"] = None
import pickle, shmloader, torch
cache = shmloader.SharedCache(torch.ones, "1MiB")
print(cache(2).add_(1).tolist(), cache(2).tolist(), tuple(cache.cache_info()))
items = [bytes(1 << 20), "two"]
print(pickle.loads(pickle.dumps(shmloader.SharedList(items))) == items)
"""


def test_without_the_compiled_module_it_calls_the_function():
    command = [sys.executable, "-c", WITHOUT_THE_MODULE]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=100)
    assert done.stdout == "[2.0, 2.0] [1.0, 1.0] (0, 2, 0, 0)\nTrue\n", done.stderr
    assert done.stderr.count("stores nothing: shmloader") == 1


def under_ulimits():
    limit("FSIZE", 5 * MiB)
    limit("AS", (procfs.status("VmSize") << 10) + 1024 * MiB)
    cache = SharedCache(pattern, "100GiB")
    check_epoch(cache, 8)
    return check_epoch(cache, 8)[:3]


@pytest.mark.needs("memfd")
def test_under_ulimits_it_keeps_what_fits():
    with Fresh(under_ulimits) as job:
        assert job.result() == (4, 12, 4)
        assert job.output.count("the file size limit (ulimit -f)") == 1, job.output
