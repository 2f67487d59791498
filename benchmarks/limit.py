"""The speed of a transport that costs nothing.

One process for each core loads batches, collates them into warm memory and reads them itself.
"""

from __future__ import annotations

import ctypes
import itertools
import multiprocessing
import os
from collections.abc import Iterator

import torch

from benchmarks.job import Job
from benchmarks.peers.tuning import keep_heap_warm
from benchmarks.worker_pool import WorkerPool
from shmloader._cli.bench.consumer import checksum, read_every_byte
from shmloader._codec.collate import collate_into

# Enough that no core idles at the end, and too few for the counter's lock to show.
_CLAIMS_PER_CORE = 32
_M_MMAP_MAX = -4


class Limit:
    """Yields None for each batch, since none leaves the process that made it."""

    def __init__(self, job: Job) -> None:
        cores = len(os.sched_getaffinity(0))
        self._job = job
        self._step = max(1, job.batches // (cores * _CLAIMS_PER_CORE))
        self._claimed = multiprocessing.Value("q", 0)
        self._workers = WorkerPool(cores, _prepare, self._work)

    def _work(self, worker: int) -> None:
        while numbers := self._claim():
            for number in numbers:
                read_every_byte(self._job.load(number))

    def _claim(self) -> range:
        with self._claimed.get_lock():
            first = self._claimed.value
            self._claimed.value = first + self._step
        return range(first, min(first + self._step, self._job.batches))

    def __iter__(self) -> Iterator[None]:
        self._claimed.value = 0
        self._workers.start()
        self._workers.wait()
        return itertools.repeat(None, self._job.batches)

    def close(self) -> None:
        self._workers.close()


def checksums(job: Job) -> list[int]:
    """Of the batches as the limit collates them, which the race cannot see."""
    ours, theirs = multiprocessing.Pipe()
    workers = WorkerPool(
        1, _prepare, lambda _: theirs.send([checksum(job.load(n)) for n in range(job.batches)])
    )
    theirs.close()
    try:
        workers.start()
        return list(ours.recv())
    finally:
        workers.close()


def _prepare() -> None:
    torch.set_num_threads(1)
    keep_heap_warm()
    # Even a warm heap would give new pages for a request over 32 MiB.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    collate_into(None)
