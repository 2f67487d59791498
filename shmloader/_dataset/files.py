"""The files that hold a dataset: what goes into which, and how a new worker maps one."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from shmloader import _core
from shmloader._compat.mp import Inherited
from shmloader._os import IS_LINUX

_Item = TypeVar("_Item")

_OWN_FILE_BYTES = 8 << 20
_MOST_OWN_FILES = 16
# With pages of its own, an item's memory can go back alone. Other systems' pages are too large.
UNIT_BYTES = _core.PAGE_BYTES if IS_LINUX else 64
_own_files: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()


def aligned(size: int) -> int:
    return -(-size // UNIT_BYTES) * UNIT_BYTES


def by_file(items: Iterable[_Item], size: Callable[[_Item], int]) -> list[list[_Item]]:
    """Give each of the few largest items a file of its own, and put all the rest in one more.

    Closing a file gives back its memory and its addresses, even on a host that cannot punch holes.
    """
    items = list(items)
    large = max(_OWN_FILE_BYTES, sum(map(size, items)) // _MOST_OWN_FILES)
    groups = [[item] for item in items if size(item) >= large]
    rest = [item for item in items if size(item) < large]
    return [*groups, rest] if rest else groups


class Call:
    """Unpickles as the result of `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


@dataclass(frozen=True, eq=False)
class MappedFile:
    """Unpickles as `mapper`'s view of the file. Pickle just one for each file and process."""

    file: Any  # Keeps the descriptor open.
    size: int
    mapper: Callable[[Inherited, int], memoryview]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.mapper, (Inherited(self.file.fileno()), self.size)

    def part(self, offset: int, size: int) -> Call:
        return Call(_part, self, offset, size)


def map_snapshot(file: Inherited, size: int) -> memoryview:
    try:
        return memoryview(mmap.mmap(file.fd, size, access=mmap.ACCESS_COPY))
    finally:
        os.close(file.fd)


def map_shared(file: Inherited, size: int) -> memoryview:
    try:
        return memoryview(_core.MappedSegment(file.fd, size, True))
    finally:
        _core.close_handle(file.fd)


def map_own(file: Inherited, size: int) -> memoryview:
    """For a file that no other process maps."""
    memory = map_shared(file, size)
    _own_files[memory.obj] = size
    return memory


def own_bytes() -> int:
    """What `map_own` has mapped here. The system does not count it as this process's."""
    return sum(_own_files.values())


def _part(memory: memoryview, offset: int, size: int) -> memoryview:
    return memory[offset : offset + size]
