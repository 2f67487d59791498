"""Keeps caches from taking memory that the job needs.

Past a container's limit, a commit does not fail: the kernel kills a process. So a cache looks
before it grows, and leaves room for the job to grow. If the job outgrows that room, a thread has
the cache give memory back.
"""

from __future__ import annotations

from shmloader import _native
from shmloader._errors import SegmentError
from shmloader._os import memory
from shmloader._sizes import format_size

if _native.IS_LOADED:
    from shmloader import _core

# A cache leaves at least this much free, beyond the margin of `headroom`. With under half of it
# left, the cache gives back what makes it free again.
_RESERVE = 256 << 20
# How far a cache may grow from one look to the next.
_STEP_BYTES = 32 << 20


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


def watch(store: _core.CacheStore) -> _core.CacheWatch | None:
    """The thread runs for as long as the caller keeps the result."""
    gauges = memory.host_memory().gauges()
    return _core.CacheWatch(store, gauges, _RESERVE) if gauges else None
