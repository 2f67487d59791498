"""Decides when a worker starts its next task, and what memory it keeps in between.

Memory that was just used is much faster to fill than new memory, so a busy worker keeps that of
its last samples, and the arena keeps its free blocks. Both go back to the host when the worker has
time to spare, or the host has no memory to spare.
"""

import collections
import queue
import sys
from time import monotonic, sleep

from shmloader import _core
from shmloader._os import memory
from shmloader._sizes import format_size
from shmloader._worker.config import WorkerConfig
from shmloader._worker.growth import GrowthWatch
from shmloader._worker.spent_samples import SpentSamples

# A worker rests once it has waited as long as its last task took, within these bounds. By then the
# prefetch is full or the epoch is over.
_LEAST_PATIENCE, _MOST_PATIENCE = 0.025, 0.25
# With no task for any worker for this long, the arena keeps only its reserve.
_EXPIRY_SECONDS = 1.0
# The reserve is the trainer's own memory divided by this.
_RESERVE_FRACTION = 10
# How often a busy worker reads the host's limits.
_CHECK_SECONDS = 0.25
# Spare blocks may take the host's free memory divided by this.
_SPARE_FRACTION = 8
# A smaller batch never waits for memory: the saving would not be worth a slower job.
_SMALL_BATCH = 1 << 20
# Free memory that we leave unused. A larger margin would slow jobs that stock runs at full speed.
_MARGIN = 32 << 20


class Pacer:
    def __init__(
        self, endpoint: _core.WorkerEndpoint, config: WorkerConfig, spent: SpentSamples
    ) -> None:
        self._endpoint = endpoint
        self._config = config
        self._spent = spent
        self._growth = GrowthWatch(endpoint)
        self._task_began = monotonic()
        self._next_check = 0.0
        # A few batches of this size could use up the memory that was free at the last check.
        self._large_batch = 0
        # A wait for memory also delays the tasks that queue behind it.
        self._waits: collections.deque[float] = collections.deque(maxlen=config.prefetch)

    def wait(self, seconds: float) -> None:
        """Return when the worker should take its next task. Raises Empty after `seconds`."""
        endpoint = self._endpoint
        waited = _LEAST_PATIENCE if seconds > _LEAST_PATIENCE else seconds
        if not endpoint.await_task(waited):
            began = monotonic() - waited
            patience = min(began - self._task_began, _MOST_PATIENCE, seconds)
            if not endpoint.await_task(patience - waited):
                self._rest(until=began + seconds)
        self._task_began = monotonic()
        if self._task_began >= self._growth.next_look:
            self._growth.look()
        if self._task_began >= self._next_check or endpoint.batch_bytes() >= self._large_batch:
            self._wait_for_memory()

    def _rest(self, until: float) -> None:
        """Give back spare memory, and keep waiting for a task."""
        endpoint = self._endpoint
        endpoint.rest()
        self._waits.clear()
        endpoint.note_delay(0)
        # On a board, any worker may collate the next batch, so each would keep a batch's worth.
        is_sharing = self._config.board and endpoint.batch_bytes() >= _SMALL_BATCH
        if self._spent.free() or is_sharing:
            memory.trim_heap()
        while not endpoint.await_task(min(until - monotonic(), _EXPIRY_SECONDS)):
            if monotonic() >= until:
                raise queue.Empty
            endpoint.expire()
            self._check_limits()

    def _wait_for_memory(self) -> None:
        """If memory is short, wait until there is enough or the training loop needs this batch."""
        endpoint = self._endpoint
        if short := self._shortage():
            self._spent.free()
            memory.trim_heap()
            short = self._shortage()
        began, next_check = monotonic(), 0.0
        while short and not endpoint.wanted() and not endpoint.may_exit():
            endpoint.pause()
            endpoint.note_shortage(short)
            waited = monotonic() - began
            sleep(min(0.001 + waited / 50, 0.05))
            if waited >= next_check:
                short, next_check = self._shortage(), waited + min(0.02 + waited / 5, 1.0)
        self._task_began = monotonic()
        if not short:
            self._waits.clear()
        self._waits.append(self._task_began - began)
        endpoint.note_delay(int(sum(self._waits) * 1000))

    def _shortage(self) -> str:
        """What to tell the user if the next batch does not fit the free memory, or ""."""
        endpoint, room = self._endpoint, self._check_limits()
        batch = endpoint.batch_bytes()
        # We need room for our samples, our batch, and the batch of each worker that is loading.
        needed = batch * (2 + endpoint.loading()) - endpoint.spare_bytes()
        if room is None or batch < _SMALL_BATCH or needed * self._config.ranks <= room.size:
            return ""
        ranks = f" for {self._config.ranks} ranks" if self._config.ranks > 1 else ""
        return (
            f"is loading fewer batches ahead, which is slower: a batch takes {format_size(batch)}, "
            f"and {room}{ranks}"
        )

    def _check_limits(self) -> memory.Headroom | None:
        """Read the host's limits, and set how much spare memory may be kept."""
        endpoint = self._endpoint
        room = memory.host_memory().headroom(_MARGIN)
        ours = (
            sys.maxsize
            if room is None
            else room.size // self._config.ranks + endpoint.spare_bytes()
        )
        spare = ours // _SPARE_FRACTION
        trainer = memory.private_bytes(self._config.trainer_pid)
        # A checkpoint may double the trainer at any moment, faster than we could make room.
        endpoint.limit_spare(trainer // _RESERVE_FRACTION if ours > trainer else 0, spare)
        self._large_batch = max(spare // self._config.workers, _SMALL_BATCH)
        self._next_check = monotonic() + _CHECK_SECONDS
        return room
