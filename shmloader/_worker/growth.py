"""Notices when a worker's private memory keeps growing, and tells the trainer."""

import gc
import os
from time import monotonic, thread_time

from shmloader import _core
from shmloader._dataset.files import own_bytes
from shmloader._os import memory

_LEAST_GROWTH = 64 << 20
# Samples, a collate's temporaries and the batch itself can take a few batches' memory between them.
_BATCHES = 8
# Growth counts once it has come in so many steps, so that loading a model or an index does not.
_STEPS, _STEP_BYTES = 3, 8 << 20
# The first tasks import modules and open files.
_WARM_UP_TASKS = 2
_LOOK_SECONDS = 0.02
# Measuring walks the page tables. It may take one part in so many of the time.
_WHILE_GROWING, _WHILE_STEADY = 20, 200
_USUAL_THRESHOLD = 700


class GrowthWatch:
    """Make it before `worker_init_fn`. Call `look` between tasks, once `next_look` has come."""

    def __init__(self, endpoint: _core.WorkerEndpoint) -> None:
        self._endpoint = endpoint
        self._collector = _Collector()
        self.next_look = 0.0
        self._tasks = self._steps = self._grown = self._copied = 0
        # The memory that was this process's alone, at its highest. The next two are of that moment.
        self._highest: int | None = None
        self._touched = self._resident = 0

    def look(self) -> None:
        self._tasks += 1
        if self._tasks <= _WARM_UP_TASKS:
            return
        self.next_look = monotonic() + _LOOK_SECONDS
        touched = memory.touched_bytes()
        if self._highest is None or touched - self._touched >= _STEP_BYTES:
            began = thread_time()
            share = _WHILE_GROWING if self._measure(touched) else _WHILE_STEADY
            self.next_look += share * (thread_time() - began)

    def _measure(self, touched: int) -> bool:
        """Whether the memory may be growing."""
        highest, now = self._highest, self._collector.look(memory.unshared_bytes())
        rise = 0 if highest is None else now - highest
        if rise >= _STEP_BYTES:
            # A page also becomes ours alone when the trainer copies it, which is not our doing.
            grown = min(rise, touched - self._touched)
            self._grown += grown
            if self._steps:
                self._copied += grown - min(max(_resident_bytes() - self._resident, 0), grown)
            else:
                memory.trim_heap()  # Reusing the trainer's freed heap would look like copying.
            self._steps += 1
        if rise >= _STEP_BYTES or highest is None:
            self._highest, self._touched, self._resident = now, touched, _resident_bytes()
        limit = max(_LEAST_GROWTH, _BATCHES * self._endpoint.batch_bytes())
        counted = (
            it * (self._steps >= _STEPS and it > limit) for it in (self._grown, self._copied)
        )
        self._endpoint.note_memory(now + own_bytes(), *counted)
        return highest is None or rise > _STEP_BYTES // 4


class _Collector:
    """Turns on a garbage collector that the trainer had turned off, once that proves necessary.

    Such a trainer collects by hand, which nothing does in a worker.
    """

    def __init__(self) -> None:
        self._is_off = not (gc.isenabled() and gc.get_threshold()[0])
        self._after_the_last: int | None = None
        self._allowed_growth = _LEAST_GROWTH

    def look(self, size: int) -> int:
        """Takes the memory that is this process's alone, and returns it as it is afterwards."""
        if self._after_the_last is None:
            self._after_the_last = size
        if not self._is_off or (growth := size - self._after_the_last) < self._allowed_growth:
            return size
        memory.trim_heap()
        before = memory.unshared_bytes()
        gc.collect()
        memory.trim_heap()
        self._after_the_last = size = memory.unshared_bytes()
        self._allowed_growth *= 2  # So that collecting in vain takes a bounded share of the time.
        if before - size > growth // 4:
            self._is_off = False
            gc.enable()
            gc.set_threshold(gc.get_threshold()[0] or _USUAL_THRESHOLD)
        return size


def _resident_bytes() -> int:
    """Unlike the memory that is ours alone, this does not rise when we copy an inherited page."""
    return memory.private_bytes(os.getpid())
