"""`_core.Records` in Python, for a SharedList where the compiled module is missing."""

import operator
import struct
from collections.abc import Callable
from typing import Any

_BOUNDS = struct.Struct("QQ")


class Records:
    _slice: Callable[[slice], Any]

    def __init__(
        self, memory: bytes, first: int, stride: int, count: int, loads: Callable[[Any], Any], /
    ) -> None:
        if "_records" in vars(self):
            raise TypeError("a SharedList is read-only")
        self._records = memoryview(memory), first, stride, loads
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._slice(key)
        index, (memory, first, stride, loads) = operator.index(key), self._records
        if not -self._count <= index < self._count:
            raise IndexError(f"index {index} is out of range for {self._count} items")
        start, end = _BOUNDS.unpack_from(memory, first + index % self._count * stride)
        return loads(memory[start:end])
