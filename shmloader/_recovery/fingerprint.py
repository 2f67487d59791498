"""A cheap checksum of a batch. It reads a few hundred elements of each tensor or array."""

import functools
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_ELEMENTS = 256
_DEPTH = 8


def fingerprint(batch: object, so_far: int) -> int:
    """Equal in any process for equal batches. An object that cannot be read counts as its class."""
    return zlib.crc32(pickle.dumps(_summary(batch, _DEPTH), 2), so_far)


@functools.lru_cache(64)
def _positions(length: int) -> np.ndarray[Any, Any]:
    if length <= _ELEMENTS:
        return np.arange(length)
    # Steps of the golden ratio spread evenly, and never keep to one column.
    return (np.arange(_ELEMENTS) * 0.6180339887498949 % 1 * length).astype(np.int64)


def _summary(value: Any, depth: int) -> int:
    try:
        return zlib.crc32(_bytes_of(value, depth))
    except Exception:
        return zlib.crc32(type(value).__name__.encode())


def _bytes_of(value: Any, depth: int) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, (str, int, float, np.generic)):
        return repr(value).encode()
    if isinstance(value, torch.Tensor):
        elements = value.detach().take(torch.from_numpy(_positions(value.numel())))
        return str(value.shape).encode() + elements.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        chosen = value.flat[_positions(value.size)]
        if not value.dtype.hasobject and not value.dtype.names:
            return str(value.shape).encode() + chosen.tobytes()
        value = chosen.tolist()
    if isinstance(value, (list, tuple)):
        parts = [value[position] for position in _positions(len(value)).tolist()]
    else:
        parts = list((value if isinstance(value, Mapping) else vars(value)).values())
    return pickle.dumps([_summary(part, depth - 1) for part in parts if depth], 2)
