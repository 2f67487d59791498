"""Sizes and allocates an iterator's arena, and each worker's segment."""

import functools
import os

from shmloader import _core
from shmloader._compat import mp
from shmloader._errors import SegmentError
from shmloader._os import backing, limits, memory, processes
from shmloader._sizes import format_size

_PAGE = _core.PAGE_BYTES
# The header and both rings. Larger rings stream no faster, as they outgrow the cache.
_CONTROL_BYTES = 384 << 10
# How far an arena can grow for each worker. Each GiB takes 16 KiB of its table.
_ARENA_BYTES = 16 << 30

# A child would keep the warm arena's memory if we ended first. Our own workers fork only once
# their pool has taken that arena.
processes.before_fork(_core.drop_warm_arena)


@functools.cache
def _drop_warm_arena_at_exit(pid: int) -> None:
    # atexit would not do: a multiprocessing child skips it.
    mp.Finalize(None, _core.drop_warm_arena, exitpriority=-1)


def _whole_pages(size: int) -> int:
    return max(size // _PAGE, -(-_core.MIN_CONTROL_BYTES // _PAGE)) * _PAGE


def _file_size_limit() -> int:
    limit = limits.soft_limits()["file_size_bytes"]
    return 1 << 62 if limit is None else limit


def _control_bytes(ring_bytes: int | None) -> int:
    total = _file_size_limit() if ring_bytes is None else _whole_pages(ring_bytes)
    return _whole_pages(min(total // 4, _CONTROL_BYTES))


def _create(size: int, what: str, capacity: int = 0) -> _core.Segment:
    try:
        return backing.create_segment(size, capacity)[0]
    except SegmentError as error:
        raise SegmentError(
            f"cannot allocate {format_size(size)} for {what}: {error}. "
            "Run `shmloader doctor` to see what this host allows."
        ) from None


def allocate_segment(ring_bytes: int | None, index: int) -> _core.Segment:
    """The header and the rings of worker `index`."""
    return _create(_control_bytes(ring_bytes), f"worker {index}'s ring")


def allocate_claims(arena: _core.TrainerArena, index: int) -> _core.Segment:
    """Where worker `index` records its blocks, so that they can be freed if it dies."""
    return _create(arena.claims_bytes(), f"worker {index}'s record of its blocks")


def allocate_arena(
    ring_bytes: int | None, workers: int, ranks: int, prefetch: int
) -> _core.TrainerArena:
    """With `ring_bytes`, the arena gets all of it that the workers' segments do not take."""
    # The trainer holds one batch while it takes the next.
    depth = workers * prefetch + 2
    _drop_warm_arena_at_exit(os.getpid())
    # Under `ulimit -f`, the batches that are kept from an earlier arena would use up its file.
    if ring_bytes is not None or limits.soft_limits()["file_size_bytes"] is not None:
        _core.drop_warm_arena()
    if ring_bytes is None:
        total = min(workers * _ARENA_BYTES, 1024 * _file_size_limit(), backing.largest_capacity())
        if warm := _core.take_warm_arena(total, depth):
            return warm
        file = _create(_core.arena_table_bytes(total), "the workers' arena", total)
        return _core.TrainerArena(file, total, True, depth)

    size = _whole_pages(ring_bytes)
    try:
        if refusal := memory.host_memory().refusal(size, workers=workers, ranks=ranks):
            raise SegmentError(refusal)
        if (room := memory.address_space()) and size * workers > room.size:
            raise SegmentError(str(room))
        # Under `ulimit -f` the arena may be smaller, but not smaller than one worker's share.
        total = min(workers * (size - _control_bytes(size)), max(size, _file_size_limit()))
        total -= total % _PAGE
        file = backing.create_segment(max(total, _core.arena_table_bytes(total)))[0]
        return _core.TrainerArena(file, total, False, depth)
    except SegmentError as error:
        whose = f"each of {workers} workers' rings" if workers > 1 else "worker 0's ring"
        raise SegmentError(
            f"cannot allocate {format_size(size)} for {whose}: {error}. "
            "Lower ring_bytes, or leave it unset."
        ) from None
