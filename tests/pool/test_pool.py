"""WorkerPool without torch, and a loader whose iterator is not one that we know."""

import functools
import os
import subprocess
import sys
import warnings

import pytest
from support.fresh import environment, run_fresh
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import shmloader

SQUARES = """
import os, sys
from shmloader import WorkerDiedError
from shmloader._options import Options
from shmloader._pool.diagnostics import TaskReader
from shmloader._pool.pool import WorkerPool

def square(config, fatal):
    endpoint = config.connect(len)
    while endpoint.await_task(60) and (task := endpoint.take_task()):
        if task[1] == fatal:
            os._exit(3)
        endpoint.send_plain((task[0], task[1] ** 2))

pool = WorkerPool(2, 2, Options(), [], TaskReader(repr))
for number in (5, 6):
    worker = pool.add_worker("fork", square, [13])
    worker.start()
    worker.handle.endpoint.send_plain((number, number))
print(sorted(pool.receive(60) for _ in range(2)))
worker.handle.endpoint.send_plain((7, 13))
worker.join()
try:
    pool.check()
except WorkerDiedError as error:
    print(str(error).splitlines()[2].partition(") ")[2])
pool.shut_down()
print([worker.exitcode for worker in pool.processes], "torch" in sys.modules)
"""


def test_a_pool_runs_without_torch():
    command = [sys.executable, "-c", SQUARES]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "[(5, 25), (6, 36)]",
        "exited with code 3 while loading (7, 13).",
        "[0, 3] False",
    ], done.stderr


class RenamedConstructor(_MultiProcessingDataLoaderIter):
    """Starts its workers from a function that is not called `__init__`."""

    def __init__(self, source):
        original = _MultiProcessingDataLoaderIter.__init__
        start = functools.partial(type(original), closure=original.__closure__)
        start(original.__code__.replace(co_name="start"), original.__globals__)(self, source)


def batches_of_an_unknown_iterator():
    loader = DataLoader(range(6), 2, num_workers=2, multiprocessing_context=shmloader.RingContext())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epochs = [[batch.tolist() for batch in RenamedConstructor(loader)] for _ in range(2)]
    ours = [str(warning.message) for warning in caught if "shmloader" in str(warning.message)]
    loader.collate_fn = lambda _: os._exit(0)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(RenamedConstructor(loader))
    return epochs, ours, shmloader.stats(loader).batches


def test_an_unknown_iterator_works_and_warns_once():
    epochs, [warning], batches = run_fresh(batches_of_an_unknown_iterator)
    assert epochs == [[[0, 1], [2, 3], [4, 5]]] * 2
    assert "not started by a DataLoader iterator that shmloader knows" in warning
    assert batches == 6
