"""A loader in a pool's worker, and a pool in a loader's worker."""

import concurrent.futures
import multiprocessing
import os
import signal
import time

import pytest
from support import procfs
from support.data import Items, Patterns
from support.fresh import Fresh, wait_for

from shmloader import make_loader


def trial(method):
    dataset = Patterns(4)
    dataset.check_epoch(make_loader(dataset, num_workers=2, multiprocessing_context=method))
    return multiprocessing.current_process().daemon


# A forked process cannot use the forkserver that its parent has started.
@pytest.mark.parametrize(
    "method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.needs("the template"))]
)
def test_a_loader_in_a_pool(method):
    with multiprocessing.Pool(1) as pool:
        assert pool.map(trial, [method]) == [True]


def worker_pids():
    global loader
    loader = make_loader(
        Items(lambda _: os.getpid(), 2), None, num_workers=2, persistent_workers=True
    )
    return list(loader)


@pytest.mark.parametrize("end", ["terminate", "close"])
def test_a_pool_that_ends_takes_its_loaders_workers_along(end):
    pool = multiprocessing.Pool(1)
    pids = pool.apply(worker_pids)
    getattr(pool, end)()
    pool.join()
    wait_for(lambda: not any(map(procfs.running, pids)))


def in_a_pool(index):
    with multiprocessing.get_context("spawn" if index == 1 else "fork").Pool(1) as pool:
        return pool.apply(abs, [-index])


def in_an_executor(index):
    with concurrent.futures.ProcessPoolExecutor(1) as executor:
        return executor.submit(abs, -index).result()


def in_a_loader(index):
    return next(iter(make_loader([index], None, num_workers=1)))


@pytest.mark.parametrize("load", [in_a_pool, in_an_executor, in_a_loader])
def test_processes_in_getitem(load):
    dataset = Items(lambda index: (load(index), multiprocessing.current_process().daemon), 3)
    assert list(make_loader(dataset, None, num_workers=2)) == [[n, True] for n in range(3)]


def with_busy_grandchildren():
    kept = []

    def load(index):
        context = multiprocessing.get_context(("fork", "spawn")[index])
        kept.append(executor := concurrent.futures.ProcessPoolExecutor(1, context))
        pid = executor.submit(os.getpid).result()
        executor.submit(time.sleep, 1000)
        return pid

    loader = make_loader(Items(load, 2), None, num_workers=1, persistent_workers=True)
    print("pids", *loader, loader._iterator._workers[0].pid)
    time.sleep(1000)


def test_a_datasets_processes_end_with_a_killed_trainer():
    with Fresh(with_busy_grandchildren) as job:
        pids = job.line("pids").split()
        assert len(pids) == 3 and all(map(procfs.running, pids))
        os.kill(job.process.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(procfs.running, pids)))
