"""A SharedList's memory. It has each item's pickle, and then a table of where each begins and ends.

A list's `entries` has, for each of its items, the place in the memory of that item's first bound.
"""

from __future__ import annotations

import array
import io
import pickle
from collections.abc import Iterable
from typing import Any

from shmloader import _native
from shmloader._compat import mp
from shmloader._errors import SegmentError, SerializationError
from shmloader._os import backing, memory
from shmloader._shared.items import Definitions, write_item
from shmloader._shared.passing import received
from shmloader._sizes import format_size

if _native.IS_LOADED:
    from shmloader import _core

# A list that is smaller than this lies in a `bytes`, and so takes no descriptor. Where there is no
# shared memory every list does. Forked workers share that too, but spawned ones each get a copy.
_CHUNK_BYTES = 1 << 20
_ENTRY_BYTES = 8
_STORED_BOUND = "<u8"


class ListMemory:
    """It can be pickled only for a process that is being started, or for a rank."""

    def __init__(self, data: bytes | _core.MappedSegment) -> None:
        self.bytes = data

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.bytes, bytes):
            return ListMemory, (self.bytes,)
        return _inherit, (mp.Inherited(self.bytes.fileno()), len(memoryview(self.bytes)))


def _inherit(file: mp.Inherited, size: int) -> ListMemory:
    with received(file) as (handle,):
        return ListMemory(_core.MappedSegment(handle, size, False))


class _Writer:
    """Appends to a segment, which it makes only when it first has to."""

    def __init__(self) -> None:
        self._segment: _core.Segment | None = None
        self.size = 0

    def append(self, data: memoryview) -> _core.Segment:
        size = self.size + len(data)
        try:
            # Past a container's limit, the commit would not fail but get a process killed.
            if refusal := memory.host_memory().refusal(len(data)):
                raise SegmentError(refusal)
            if size > (most := backing.largest_capacity()):
                raise SegmentError(
                    f"the file size limit or the machine's memory is {format_size(most)}"
                )
            if not self._segment:
                self._segment = backing.create_segment(size, most)[0]
            self._segment.commit(size)
        except SegmentError as error:
            raise SegmentError(
                f"cannot grow a SharedList to {format_size(size)}: {error}. "
                "Raise that limit, or keep less in each item."
            ) from None
        self._segment.write(self.size, data)
        self.size = size
        return self._segment

    def finish(self, last_pickles: memoryview, table: memoryview) -> tuple[ListMemory, range]:
        end = self.size + len(last_pickles)
        entries = range(end, end + len(table) - _ENTRY_BYTES, _ENTRY_BYTES)
        if end < _CHUNK_BYTES or _native.problem():
            return ListMemory(b"".join([last_pickles, table])), entries
        self.append(last_pickles)
        segment = self.append(table)
        return ListMemory(_core.MappedSegment(segment.fileno(), self.size, False)), entries


def pack(items: Iterable[Any]) -> tuple[ListMemory, range, list[Any]]:
    writer, chunk = _Writer(), io.BytesIO()
    table, definitions = array.array("Q", [0]), Definitions()
    for number, item in enumerate(items):
        try:
            write_item(item, chunk, definitions)
        except Exception as error:
            raise SerializationError(
                f"cannot put item {number} in a SharedList: {type(error).__name__}: {error}"
            ) from error
        table.append(writer.size + chunk.tell())
        if chunk.tell() >= _CHUNK_BYTES and not _native.problem():
            writer.append(chunk.getbuffer())
            chunk = io.BytesIO()
    return *writer.finish(chunk.getbuffer(), memoryview(table).cast("B")), definitions.kept


def export(held: ListMemory, entries: range) -> tuple[memoryview, memoryview] | None:
    """The pickles of just these items, end to end, and their bounds. None for a small list."""
    import numpy as np

    if not entries:
        return None
    whole = memoryview(held.bytes)
    starts, ends = (
        np.ndarray(len(entries), np.uint64, whole, first, entries.step if len(entries) > 1 else 0)
        for first in (entries.start, entries.start + _ENTRY_BYTES)
    )
    bounds = np.zeros(len(entries) + 1, _STORED_BOUND)
    np.cumsum(ends - starts, out=bounds[1:])
    if bounds[-1] < _CHUNK_BYTES:
        return None
    if entries.step == _ENTRY_BYTES:
        pickles = whole[starts[0] : ends[-1]]
    else:
        gathered = io.BytesIO()
        gathered.writelines(whole[start:end] for start, end in zip(starts, ends, strict=True))
        pickles = gathered.getbuffer()
    return pickles, bounds.view(np.uint8).data


def restore(pickles: memoryview, bounds: memoryview) -> tuple[ListMemory, range]:
    """Takes what `export` gave."""
    import numpy as np

    table = np.frombuffer(bounds, _STORED_BOUND).astype(np.uint64, copy=False)
    if not len(table) or table[-1] != len(pickles):
        raise pickle.UnpicklingError("this stored SharedList is corrupt")
    return _Writer().finish(pickles, table.view(np.uint8).data)
