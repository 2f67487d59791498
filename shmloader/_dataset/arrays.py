"""Shares a dataset's large NumPy arrays between workers that do not fork.

On stock each worker has its own copy, taken at `iter()`. Here the workers of one iterator map one
snapshot copy-on-write, which behaves the same. Once they have started, only they hold its files.

On Windows each worker gets its own snapshot of each large array, and uses that in place. Copying it
out of a spool would take twice its size from the commit limit.
"""

import itertools
import weakref
from typing import Any

import numpy as np

from shmloader._codec.pickler import reduce_as_bytes
from shmloader._dataset.files import (
    Call,
    MappedFile,
    aligned,
    by_file,
    map_own,
    map_snapshot,
)
from shmloader._errors import SegmentError
from shmloader._os import backing

Array = np.ndarray[Any, Any]

_SCAN_BYTES = 1 << 20
_LEAST_FOR_ONE_WORKER = 1 << 20


class ArraySnapshots:
    def __init__(self, is_for_one_worker: bool = False) -> None:
        self._is_for_one_worker = is_for_one_worker
        # By id. The weak reference tells an array from a later one at the same address.
        self._taken: dict[int, tuple[weakref.ref[Array], Call]] = {}
        self.refusal = ""

    def share(self, arrays: list[Array]) -> list[Call | None]:
        """For each array, what unpickles as it in a new worker, or None to send it by value."""
        for group in self._groups([array for array in arrays if not self._find(array)]):
            try:
                self._take(group)
            except SegmentError as error:
                self.refusal = str(error)
        return list(map(self._find, arrays))

    def close(self) -> None:
        self._taken.clear()

    def _groups(self, arrays: list[Array]) -> list[list[Array]]:
        if self._is_for_one_worker:
            # With a file for each, the worker frees any array that it drops.
            return [[array] for array in arrays if array.nbytes >= _LEAST_FOR_ONE_WORKER]
        return by_file(itertools.filterfalse(_is_blank, arrays), lambda array: array.nbytes)

    def _find(self, array: Array) -> Call | None:
        source, snapshot = self._taken.get(id(array), (None, None))
        return snapshot if source and source() is array else None

    def _take(self, arrays: list[Array]) -> None:
        size = sum(aligned(array.nbytes) for array in arrays)
        segment, _ = backing.create_segment(size)
        mapper = map_own if self._is_for_one_worker else map_snapshot
        file, offset = MappedFile(segment, size, mapper), 0
        for array in arrays:
            rebuild, (flat, *layout) = reduce_as_bytes(array)
            segment.write(offset, flat.data)
            snapshot = Call(rebuild, file.part(offset, array.nbytes), *layout)
            self._taken[id(array)] = weakref.ref(array), snapshot
            offset += aligned(array.nbytes)


def _is_blank(array: Array) -> bool:
    """Workers are likely to fill an array of zeros, and a snapshot would then be an extra copy."""
    if not array.flags.forc:
        return False
    flat = array.ravel("A").view(np.uint8)
    return not any(flat[at : at + _SCAN_BYTES].max() for at in range(0, flat.size, _SCAN_BYTES))
