"""Keeps the memory of a batch's samples, and frees one sample's just before the next is loaded.

Freed all at once, that memory would go back to the system, and the next batch would have to fault
it in again. That is a seventh of a JPEG job's time.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

# For smaller samples, keeping them costs more than it saves.
_LEAST_SAMPLE_BYTES = 64 << 10


class SpentSamples:
    def __init__(self) -> None:
        self._memory: list[list[object]] = []  # For each sample, the last one first.

    def keep(self, samples: list[Any], batch_bytes: int) -> None:
        """Call this only if the batch is a copy, which shares no memory with its samples."""
        if batch_bytes >= _LEAST_SAMPLE_BYTES * len(samples):
            self._memory = [list(_memory_of(sample)) for sample in reversed(samples)]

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


def _memory_of(sample: Any) -> Iterator[object]:
    """Only plain memory, so that nothing else of the sample's, such as a file, lives longer."""
    if type(sample) is torch.Tensor:
        if (
            sample.is_cpu
            and sample.layout is torch.strided
            and sample.untyped_storage().resizable()
        ):
            yield sample.untyped_storage()
    elif type(sample) is np.ndarray:
        if sample.flags.owndata and not sample.dtype.hasobject:
            yield sample
    elif type(sample) in (tuple, list, dict) and len(sample) <= 16:
        for part in sample.values() if type(sample) is dict else sample:
            yield from _memory_of(part)
