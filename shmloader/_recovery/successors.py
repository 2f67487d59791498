"""Starts a worker in the place of one that has died."""

from typing import Any

from shmloader._compat.iterator import LoaderIterator
from shmloader._dataset.segment import DatasetSegment, WorkerArgs
from shmloader._pool.pool import WorkerPool
from shmloader._recovery.dataset_state import DatasetState
from shmloader._recovery.messages import Resumption
from shmloader._recovery.replay import WorkerRecovery
from shmloader._start.process import RingProcess
from shmloader._stats.stopwatch import Stopwatch
from shmloader._worker.main import main


class Successors:
    def __init__(
        self,
        pool: WorkerPool,
        iterator: LoaderIterator,
        start_method: str,
        dataset: DatasetSegment,
        stopwatch: Stopwatch,
    ) -> None:
        self._pool, self._iterator, self._start_method = pool, iterator, start_method
        self._dataset, self.stopwatch = dataset, stopwatch
        self._state = DatasetState(iterator.dataset)
        self.are_persistent = iterator.persistent
        self.calls: list[Any] = []  # For each worker, the worker loop and its arguments.

    def make(self, worker: int, resumption: Resumption) -> RingProcess:
        call = WorkerArgs(
            self.calls[worker], self._dataset, self._start_method, earlier=self._state.earlier
        )
        arguments = call, WorkerRecovery(resumption, self.are_persistent)
        process = self._pool.add_worker(self._start_method, main, arguments, self._dataset, worker)
        process.daemon = True
        self._iterator.replace_worker(worker, process)
        self.stopwatch.add(process.handle.endpoint, worker)
        return process

    def start(self, process: RingProcess) -> None:
        with self._state.modes():
            process.start()
        self._dataset.workers_started()
