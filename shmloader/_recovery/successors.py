"""Starts a worker in the place of one that has died."""

from collections.abc import Callable
from typing import Any

from shmloader._compat.iterator import LoaderIterator
from shmloader._dataset.segment import DatasetSegment, WorkerArgs
from shmloader._loader.queues import RingEvent
from shmloader._pool.pool import WorkerPool
from shmloader._recovery.dataset_state import DatasetState
from shmloader._recovery.journal import Journal
from shmloader._worker.config import Resumption


class Successors:
    def __init__(
        self,
        pool: WorkerPool,
        iterator: LoaderIterator,
        start: tuple[str, Callable[..., None]],
        dataset: DatasetSegment,
        done: RingEvent,
    ) -> None:
        """`start` is the start method, and the function that a worker begins in."""
        self._pool, self._iterator, self._start = pool, iterator, start
        self._dataset, self._done = dataset, done
        self._state = DatasetState(iterator.dataset)
        self.calls: list[Any] = []  # For each worker, the worker loop and its arguments.

    def start(self, worker: int, resumption: Resumption, journal: Journal) -> None:
        arguments = WorkerArgs(self.calls[worker], self._dataset, self._start[0])
        process = self._pool.add_worker(*self._start, arguments, self._dataset, resumption, worker)
        process.daemon = True
        self._iterator.replace_worker(worker, process)
        self._done.handles[worker] = process.handle
        journal.attach(process.handle)
        with self._state.restored():
            process.start()
        self._dataset.workers_started()
