"""torchdata: a `ParallelMapper` over threads, which needs no transport and shares the GIL."""

from __future__ import annotations

import queue
from collections.abc import Iterator
from typing import Any

from torchdata.nodes import IterableWrapper, ParallelMapper

from benchmarks.job import Job
from benchmarks.peers.tuning import depth


class ThreadMapper:
    """A reset() would start new threads and sleep, so all epochs are one stream that pauses."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._numbers: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        # A group that the epoch left unfilled would wait for the next epoch.
        group = max(n for n in range(1, depth(job, least=1, most=32) + 1) if job.batches % n == 0)
        self._mapper = ParallelMapper(
            IterableWrapper(iter(self._numbers.get, None)),
            job.load,
            num_workers=job.workers,
            method="thread",
            snapshot_frequency=0,
            prebatch=group if group > 1 else None,
        )
        self._mapper.reset()

    def __iter__(self) -> Iterator[Any]:
        for number in range(self._job.batches):
            self._numbers.put(number)
        for _ in range(self._job.batches):
            yield next(self._mapper)

    def close(self) -> None:
        self._numbers.put(None)
        del self._mapper  # Its finalizer joins the threads.
