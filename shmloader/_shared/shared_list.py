"""SharedList. Its memory has each item's pickle, and then a table of where each begins and ends."""

from __future__ import annotations

import array
import io
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, final, overload

from shmloader import _native
from shmloader._compat import mp
from shmloader._errors import SegmentError, SerializationError
from shmloader._os import backing, memory
from shmloader._shared.items import Definitions, reader, write_item
from shmloader._sizes import format_size

if _native.IS_LOADED:
    from shmloader import _core
if TYPE_CHECKING or _native.IS_LOADED:
    from shmloader._core import Records
else:
    from shmloader._shared.plain_records import Records

T = TypeVar("T", covariant=True)

# A list that is smaller than this lies in a `bytes`, and so takes no descriptor. Where there is no
# shared memory every list does. Forked workers share that too, but spawned ones each get a copy.
_CHUNK_BYTES = 1 << 20
_ENTRY_BYTES = 8


@final
class SharedList(Records, Sequence[T]):
    """A read-only list that all of a loader's workers read from one piece of shared memory.

    A worker gets a private copy of each Python object that it reads, because reading writes the
    object's reference count. A SharedList holds its items as pickles, so nothing is copied. Each
    read gives a new object. A slice is a SharedList over the same memory.
    """

    __module__ = "shmloader"

    def __init__(self, iterable: Iterable[T] = ()) -> None:
        self._bind(*_pack(iterable))

    def _bind(self, held: _Memory, entries: range, definitions: list[Any]) -> SharedList[T]:
        """`entries` has, for each item, the place in the memory of its entry in the table."""
        step = entries.step if len(entries) > 1 else 0
        super().__init__(
            held.bytes, entries.start * bool(entries), step, len(entries), reader(definitions)
        )
        self._parts = held, entries, definitions
        return self

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: int) -> T: ...
        @overload
        def __getitem__(self, index: slice) -> SharedList[T]: ...
        def __getitem__(self, index: int | slice) -> Any: ...

    def _slice(self, which: slice) -> SharedList[T]:
        held, entries, definitions = self._parts
        return _over(held, entries[which], definitions)

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, SharedList)):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} item{'s' * (len(self) != 1)}>"

    def __copy__(self) -> SharedList[T]:
        return self

    def __deepcopy__(self, memo: object) -> SharedList[T]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Checkpoints hold this, and every later release must load it.
        return SharedList, (list(self),)


def _over(held: _Memory, entries: range, definitions: list[Any]) -> SharedList[Any]:
    return SharedList.__new__(SharedList)._bind(held, entries, definitions)


def _reduce_for_a_process(items: SharedList[Any]) -> tuple[Any, ...]:
    return (_over, items._parts) if mp.is_starting_a_process() else items.__reduce__()


mp.REDUCERS[SharedList] = _reduce_for_a_process


class _Memory:
    """It can be pickled only for a process that is being started."""

    def __init__(self, data: bytes | _core.MappedSegment) -> None:
        self.bytes = data

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.bytes, bytes):
            return _Memory, (self.bytes,)
        return _inherit, (mp.Inherited(self.bytes.fileno()), len(memoryview(self.bytes)))


def _inherit(file: mp.Inherited, size: int) -> _Memory:
    try:
        return _Memory(_core.MappedSegment(file.fd, size, False))
    finally:
        _core.close_handle(file.fd)


class _Writer:
    """Appends to a segment, which it makes only when it first has to."""

    def __init__(self) -> None:
        self.segment: _core.Segment | None = None
        self.size = 0

    def append(self, data: memoryview) -> None:
        size = self.size + len(data)
        try:
            # Past a container's limit, the commit would not fail but get a process killed.
            if refusal := memory.host_memory().refusal(len(data)):
                raise SegmentError(refusal)
            if size > (most := backing.largest_capacity()):
                raise SegmentError(
                    f"the file size limit or the machine's memory is {format_size(most)}"
                )
            if not self.segment:
                self.segment = backing.create_segment(size, most)[0]
            self.segment.commit(size)
        except SegmentError as error:
            raise SegmentError(
                f"cannot grow a SharedList to {format_size(size)}: {error}. "
                "Raise that limit, or keep less in each item."
            ) from None
        self.segment.write(self.size, data)
        self.size = size


def _pack(items: Iterable[Any]) -> tuple[_Memory, range, list[Any]]:
    writer, chunk, table, definitions = (
        _Writer(),
        io.BytesIO(),
        array.array("Q", [0]),
        Definitions(),
    )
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
    entries = range(table[-1], table[-1] + (len(table) - 1) * _ENTRY_BYTES, _ENTRY_BYTES)
    if writer.segment is None:
        chunk.write(table)
        return _Memory(chunk.getvalue()), entries, definitions.kept
    writer.append(chunk.getbuffer())
    writer.append(memoryview(table).cast("B"))
    mapped = _core.MappedSegment(writer.segment.fileno(), writer.size, False)
    return _Memory(mapped), entries, definitions.kept
