"""A seeded worker's task queue, which also takes samples from the board. See csrc/ipc/board.h.

The worker loop gets a task from the board only if this worker is to collate it. Its samples are
then loaded already, by this worker or by others.
"""

import math
from typing import Any

from shmloader import _core
from shmloader._codec import pieces
from shmloader._worker.config import BoardConfig
from shmloader._worker.pacing import Pacer
from shmloader._worker.queues import TaskQueue
from shmloader._worker.samples import SampleLoader

# If worker_init_fn has raised, the worker loop gives that error as the answer to its next task.
# Other workers might take every real task, so it gets this one.
SET_UP_TASK = -2


class SharingQueue(TaskQueue):
    def __init__(
        self,
        endpoint: _core.WorkerEndpoint,
        pacer: Pacer,
        samples: SampleLoader,
        board: BoardConfig,
    ) -> None:
        super().__init__(endpoint, pacer, samples)
        self._seat = _core.BoardSeat(endpoint, board.file.fd, *board.shape, samples.worker)
        self._is_set_up: bool | None = None

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        endpoint, seat, samples = self._endpoint, self._seat, self._samples
        samples.ready = None
        if self._is_set_up is None:
            self._is_set_up = samples.seeder is not None
            if not self._is_set_up:
                return SET_UP_TASK, []
        seat.may_split = self._is_set_up and samples.loads_one_by_one
        while True:
            self._pacer.wait((math.inf if timeout is None else timeout) if block else 0)
            if endpoint.has_own_task():
                return self._without_keys(endpoint.take_task())
            if job := seat.join():
                task, position = self._without_keys(job[0]), job[1]
                if position is None or self._share(task[1], position):
                    return task

    def _share(self, indices: Any, position: int) -> bool:
        """Load what we can claim of this task. Returns whether the rest of it is ours to do."""
        seat, samples = self._seat, self._samples
        loaded = samples.load_claimed(indices, position, seat)
        is_last = seat.settle_if_last()
        if is_last is False:
            is_last = self._publish(loaded)
        if is_last and self._gather(loaded):
            samples.ready = loaded
            return True
        samples.meter.end_share()
        return False

    def _publish(self, loaded: dict[int, Any]) -> bool | None:
        try:
            piece = pieces.pack(loaded)
        except Exception:
            return self._seat.settle([], 0)  # The worker that collates will load these again.
        return self._seat.settle(piece.parts, piece.seconds / (len(loaded) or 1))

    def _gather(self, loaded: dict[int, Any]) -> bool:
        seat = self._seat
        for start in seat.pieces():
            try:
                loaded.update(pieces.unpack(seat.read, start))
            except pieces.Withdrawn:
                return False
            except Exception:
                continue  # Such as a class that only the other worker has. We load those again.
        return seat.end()
