"""Keeps the memory of a batch's samples, and frees one sample's just before the next is loaded.

Freed all at once, that memory would go back to the system, and the next batch would have to fault
it in again. That is a seventh of a JPEG job's time.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from numpy import ndarray
from torch import Tensor, strided  # By name, as each part of each sample looks them up.

# For smaller samples, keeping them costs more than it saves.
_LEAST_SAMPLE_BYTES = 64 << 10


class SpentSamples:
    def __init__(self) -> None:
        self._memory: list[list[object]] = []  # For each sample, the last one first.

    def keep(self, samples: list[Any], batch_bytes: int) -> None:
        """Call this only if the batch is a copy, which shares no memory with its samples."""
        if batch_bytes >= _LEAST_SAMPLE_BYTES * len(samples):
            self._memory = [_memory_of((sample,)) for sample in reversed(samples)]

    def free_along(self, indices: Iterable[Any]) -> Iterable[Any]:
        return self._freeing(indices) if self._memory else indices

    def _freeing(self, indices: Iterable[Any]) -> Iterator[Any]:
        for index in indices:
            del self._memory[-1:]
            yield index
        self.free()

    def free(self) -> bool:
        """Returns whether there was anything to free."""
        kept, self._memory = self._memory, []
        return bool(kept)


def _memory_of(parts: Iterable[Any]) -> list[object]:
    """Only plain memory, so that nothing else of a sample's, such as a file, lives longer."""
    memory: list[object] = []
    for part in parts:
        kind = type(part)
        if kind is Tensor:
            is_dense = part.is_cpu and part.layout is strided
            if is_dense and (storage := part.untyped_storage()).resizable():
                memory.append(storage)
        elif kind is ndarray:
            if part.flags.owndata and not part.dtype.hasobject:
                memory.append(part)
        elif kind in (tuple, list, dict) and len(part) <= 16:
            memory += _memory_of(part.values() if kind is dict else part)
    return memory
