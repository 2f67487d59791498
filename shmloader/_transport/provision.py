"""Sizes and allocates a worker's segment."""

from __future__ import annotations

import mmap
import resource

from shmloader import _core
from shmloader._errors import SegmentError
from shmloader._host.backing import create_segment
from shmloader._host.memory import address_space, host_memory, local_ranks
from shmloader._sizes import format_size

# The header and both rings. Larger rings stream no faster, as they outgrow the cache.
_CONTROL_BYTES = 384 << 10


def _whole_pages(size: int) -> int:
    return max(size // mmap.PAGESIZE, -(-_core.MIN_CONTROL_BYTES // mmap.PAGESIZE)) * mmap.PAGESIZE


def _control_bytes(total: int) -> int:
    return _whole_pages(min(total // 4, _CONTROL_BYTES))


def provision(ring_bytes: int | None, index: int, workers: int) -> tuple[_core.Segment, int]:
    """The committed segment for worker `index`, and how much of it precedes the arena."""
    if ring_bytes is None:
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        size = _control_bytes(4 * _CONTROL_BYTES if limit == resource.RLIM_INFINITY else limit)
        try:
            return create_segment(size)[0], size
        except SegmentError as error:
            raise SegmentError(
                f"cannot allocate {format_size(size)} for worker {index}'s ring: {error}. "
                "Run `shmloader doctor` to see what this host allows."
            ) from None

    size = _whole_pages(ring_bytes)
    # The first worker answers for all, so that none starts unless all can.
    count, ranks = (workers, local_ranks()) if index == 0 else (1, 1)
    try:
        if refusal := host_memory().refusal(size, workers=count, ranks=ranks):
            raise SegmentError(refusal)
        if (room := address_space()) and size * count > room.size:
            raise SegmentError(str(room))
        return create_segment(size)[0], _control_bytes(size)
    except SegmentError as error:
        whose = f"each of {count} workers' rings" if count > 1 else f"worker {index}'s ring"
        raise SegmentError(
            f"cannot allocate {format_size(size)} for {whose}: {error}. "
            "Lower ring_bytes, or leave it unset."
        ) from None
