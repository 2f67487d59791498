"""Sends a large array that lies in a read-only mapping of a file as that file, not as its bytes."""

import mmap
from typing import Any

import numpy as np

from shmloader._dataset.files import Call
from shmloader._os import files

# A smaller array is copied, as on stock. The trainer may then save its file again at any time.
_LEAST_BYTES = 64 << 20


class MappedArrays:
    """For one pickle."""

    def __init__(self) -> None:
        self._by_address: dict[int, files.MappedPath] = {}
        self._calls: dict[mmap.mmap, Call | None] = {}

    def reduce(self, array: np.ndarray[Any, Any]) -> Any:
        memory: Any = array
        while isinstance(memory, np.ndarray):
            memory = memory.base
        if type(memory) is not mmap.mmap or array.nbytes < _LEAST_BYTES:
            return NotImplemented
        start = np.frombuffer(memory, np.uint8).ctypes.data
        # torch.from_numpy refuses another byte order or a negative stride, which a copy has not.
        is_usual = array.dtype.isnative and min(array.strides, default=0) >= 0
        if not is_usual or not (call := self._call(memory, start)):
            return NotImplemented
        layout = array.shape, array.dtype, call, array.ctypes.data - start, array.strides
        return _array_over, (type(array), *layout)

    def _call(self, memory: mmap.mmap, start: int) -> Call | None:
        if memory not in self._calls:
            if start not in self._by_address:
                self._by_address = files.read_only_mappings()
            mapped = self._by_address.get(start)
            file = mapped and files.NamedFile.of(mapped)
            self._calls[memory] = (
                Call(files.NamedFile.map_copy, file, len(memory)) if file else None
            )
        return self._calls[memory]


def _array_over(cls: type, *layout: Any) -> Any:
    return np.ndarray(*layout).view(cls)
