"""Keeps caches from taking memory that the job needs.

Past a container's limit, a commit does not fail: the kernel kills a process. So a cache looks
before it grows, and leaves room for the job to grow. If the job outgrows that room, a thread has
the cache give memory back.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from typing import Protocol

from shmloader._errors import SegmentError
from shmloader._os import memory, processes
from shmloader._sizes import format_size

# A cache leaves at least this much free, beyond the margin of `headroom`. With under half of it
# left, the cache gives back what makes it free again.
_RESERVE = 256 << 20
# How far a cache may grow from one look to the next.
_STEP_BYTES = 32 << 20
# The thread sleeps for as long as a job that grows at this rate would take to fill the memory.
_BYTES_A_SECOND = 8 << 30
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.01, 1.0


def allowance(written: int, wanted: int, trainer: int) -> int:
    """The size, `wanted` or more, to which a cache may grow. Raises SegmentError if there is none.

    `written` is how much of the cache the host had allocated before this call.
    """
    room = memory.host_memory().headroom()
    if room is None:
        return wanted + _STEP_BYTES
    # A checkpoint may double the trainer at any moment.
    reserve = max(memory.private_bytes(trainer), _RESERVE)
    most = written + room.size - reserve
    if wanted > most:
        raise SegmentError(f"{room}, and the job may need {format_size(reserve)} of that")
    return min(wanted + _STEP_BYTES, most)


class Giver(Protocol):
    def give_back(self, size: int, why: str) -> int:
        """Free up to `size` bytes, and return how many."""


class _Watch:
    """One thread serves all the caches that this process has made, and ends after the last."""

    def __init__(self) -> None:
        self._forget()
        processes.after_fork_in_child(self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._caches: list[weakref.ref[Giver]] = []  # The thread runs while this has any.

    def add(self, cache: Giver) -> None:
        if memory.host_memory().headroom() is None:
            return
        with self._lock:
            if not self._caches:
                threading.Thread(target=self._run, name="shmloader_cache", daemon=True).start()
            self._caches.append(weakref.ref(cache))

    def _run(self) -> None:
        while True:
            time.sleep(self._look())
            with self._lock:
                self._caches = [it for it in self._caches if it() is not None]
                if not self._caches:
                    return

    def _look(self) -> float:
        """Returns the seconds until the next look."""
        if (room := memory.host_memory().headroom()) is None:
            return _LONGEST_SLEEP
        if room.size < _RESERVE // 2:
            lacking = _RESERVE - room.size
            for reference in self._caches[::-1]:
                # A filter may turn the warning into an error, which nothing here could handle.
                with contextlib.suppress(Warning):
                    if lacking > 0 and (cache := reference()) is not None:
                        lacking -= cache.give_back(lacking, str(room))
        return min(max(room.size / _BYTES_A_SECOND, _SHORTEST_SLEEP), _LONGEST_SLEEP)


watch = _Watch().add
