"""One process's view of a cache's memory. csrc/ipc/cache_store.h describes that memory."""

from __future__ import annotations

import gc
import os
import weakref
from typing import Any

from shmloader import _native
from shmloader._compat import mp
from shmloader._errors import SegmentError, warn
from shmloader._os import backing, memory
from shmloader._shared.cache import results, room
from shmloader._shared.passing import received
from shmloader._sizes import format_size

if _native.IS_LOADED:
    from shmloader import _core

MISSING = object()
# Under `ulimit -v` only the table is mapped, and may take one part in so many of the addresses.
_ADDRESS_SHARE = 8
_MUCH_BYTES = 16 << 20

_made: weakref.WeakSet[Store] = weakref.WeakSet()


class _GivenBack(BaseException):
    """Ends the unpickling of a result. No `except Exception` of the result's classes stops it."""


class Store:
    """It can be pickled only for a process that is being started, or for a rank."""

    def __init__(self, handles: list[int], sizes: tuple[int, int], name: str, trainer: int) -> None:
        self._native = _core.CacheStore(handles[0], handles[1], *sizes)
        self._sizes, self._name, self._trainer = sizes, name, trainer
        self._allowed = 0  # The size at which this process next looks at the free memory.

    def __reduce__(self) -> tuple[Any, ...]:
        files = [mp.Inherited(handle) for handle in self._native.handles()]
        return _inherit, (files, self._sizes, self._name, self._trainer)

    def watch(self) -> None:
        """Call this in each rank's trainer."""
        self._trainer = os.getpid()
        self._watch = room.watch(self._native)

    def counts(self) -> tuple[int, int, int, int]:
        return self._native.counts()

    def get(self, key: str) -> Any:
        """A new copy of the result, or MISSING."""
        result = MISSING
        if found := self._native.find(key):
            head, offset = found

            def fill(into: memoryview) -> None:
                nonlocal offset
                if not self._native.read(offset, into):
                    raise _GivenBack
                offset += len(into)

            try:  # noqa: SIM105 - `suppress` would take a fifth of a small hit's time.
                result = results.unpack(head, fill)
            except _GivenBack:
                pass
        self._native.count(result is not MISSING)
        return result

    def add(self, key: str, parts: list[memoryview]) -> None:
        native = self._native
        if native.has_given_back() and native.raise_flag(_core.CacheFlag.TOLD_OF_GIVING_BACK):
            warn(
                f"{self._name} has given memory back, as the job had nearly run out. The results "
                "that it dropped are computed on each call. Add memory, or lower max_bytes."
            )
        try:
            while wanted := native.add(key, parts, self._allowed):
                self._allowed = room.allowance(native.written(), wanted, self._trainer)
        except SegmentError as error:
            if native.raise_flag(_core.CacheFlag.STOPPED):
                warn(
                    f"{self._name} stops growing at {format_size(native.written())}: {error}. "
                    "Other results are computed on each call. Raise that limit, or lower max_bytes."
                )

    def note_random_draw(self) -> None:
        if self._native.raise_flag(_core.CacheFlag.SAW_RANDOM_DRAW):
            warn(
                f"{self._name} does not store a call that draws from the global generator of "
                "random, NumPy or torch, as every epoch would then get the same draw. Cache only "
                "the steps before the first random one."
            )


class NoStore:
    """Where there is no shared memory. It counts only this process's calls."""

    def __init__(self) -> None:
        self._misses = 0

    def watch(self) -> None:
        pass

    def counts(self) -> tuple[int, int, int, int]:
        return 0, self._misses, 0, 0

    def get(self, key: str) -> Any:
        self._misses += 1
        return MISSING

    def add(self, key: str, parts: list[memoryview]) -> None:
        pass

    def note_random_draw(self) -> None:
        pass


def create_store(max_bytes: int, name: str) -> Store | NoStore:
    if problem := _native.problem():
        warn(f"{name} stores nothing: {problem}")
        return NoStore()
    # A dataset whose cache has one of its methods is a cycle, which only a collection frees.
    if sum(store._native.written() for store in _made) >= _MUCH_BYTES:
        gc.collect()
    most = min(max_bytes, memory.physical_bytes(), backing.largest_capacity())
    header = _core.CACHE_HEADER_BYTES
    table_bytes = min(header + most, backing.largest_capacity())
    if addresses := memory.address_space():
        table_bytes = min(table_bytes, header + addresses.size // _ADDRESS_SHARE)
    try:
        segments = backing.create_segment(header, table_bytes), backing.create_segment(0, most)
        handles = [segment.fileno() for segment, _ in segments]
        _made.add(store := Store(handles, (table_bytes, most), name, os.getpid()))
        return store
    except SegmentError as error:
        raise SegmentError(
            f"cannot make {name}: {error}. Run `shmloader doctor` to see what this host allows."
        ) from None


def _inherit(files: list[mp.Inherited], *settings: Any) -> Store:
    with received(*files) as handles:
        return Store(handles, *settings)
