"""SharedList: the sequence, and the ways in which it reaches another process."""

from __future__ import annotations

import copyreg
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, final, overload

from shmloader import _native
from shmloader._compat import mp
from shmloader._shared import list_memory
from shmloader._shared.items import reader
from shmloader._shared.list_memory import ListMemory
from shmloader._shared.ranks import one_for_each_host
from shmloader._shared.stored_bytes import from_stored, to_stored

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
if TYPE_CHECKING or _native.IS_LOADED:
    from shmloader._core import Records
else:
    from shmloader._shared.plain_records import Records

T = TypeVar("T", covariant=True)

# The first field of a large list's stored state.
_FORMAT = 1


@final
class SharedList(Records, Sequence[T]):
    """A read-only list that all of a loader's workers read from one piece of shared memory.

    A worker gets a private copy of each Python object that it reads, because reading writes the
    object's reference count. A SharedList holds its items as pickles, so nothing is copied. Each
    read gives a new object. A slice is a SharedList over the same memory.

    With `group`, every rank of that process group must make the call. One rank on each host reads
    `iterable`, and the others map its list.
    """

    __module__ = "shmloader"

    def __init__(self, iterable: Iterable[T] = (), *, group: ProcessGroup | None = None) -> None:
        self._bind(*one_for_each_host(group, "a SharedList", lambda: list_memory.pack(iterable)))

    def _bind(self, held: ListMemory, entries: range, definitions: list[Any]) -> SharedList[T]:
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

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Checkpoints hold both forms, and every later release must load them.
        held, entries, definitions = self._parts
        if not (packed := list_memory.export(held, entries)):
            return SharedList, (list(self),)
        pickles, bounds = (to_stored(it, int(protocol)) for it in packed)
        state = _FORMAT, pickle.loads, pickles, bounds, definitions
        return copyreg.__newobj__, (SharedList,), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _FORMAT:
            raise pickle.UnpicklingError("this SharedList was stored by a later shmloader")
        _, loads, pickles, bounds, definitions = state
        # Reading an item unpickles it with no restriction. So a restricted unpickler, such as
        # torch's weights_only, must not be able to make a list unless it allows that function too.
        if loads is not pickle.loads:
            raise pickle.UnpicklingError("this stored SharedList is corrupt")
        self._bind(*list_memory.restore(from_stored(pickles), from_stored(bounds)), definitions)


def _over(held: ListMemory, entries: range, definitions: list[Any]) -> SharedList[Any]:
    return SharedList.__new__(SharedList)._bind(held, entries, definitions)


def _reduce_for_a_process(items: SharedList[Any]) -> tuple[Any, ...]:
    return (_over, items._parts) if mp.is_starting_a_process() else items.__reduce_ex__(4)


mp.REDUCERS[SharedList] = _reduce_for_a_process
