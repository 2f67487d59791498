"""Finds the part of a dataset that has the most Python objects, from a sample of them."""

import contextlib
import gc
import itertools
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from shmloader._sizes import format_size

_FEW, _DEPTH, _MOST_OBJECTS = 8, 12, 20_000
_WORTH_NAMING = 8 << 20


def why_copied(dataset: Any) -> str:
    """What to tell the user whose forked workers are copying the trainer's memory."""
    path, size = "", 0
    with contextlib.suppress(Exception):  # The size of an object may run the user's code.
        path, size = _largest_part(dataset)
    cause = (
        "The dataset is being copied, as a forked worker copies each Python object that it reads"
    )
    if size < _WORTH_NAMING:
        return f"{cause}. A long list that it uses belongs in a shmloader.SharedList."
    return (
        f"{cause}. Its largest attribute is {path}, with about {format_size(size)} of Python "
        "objects: keep those in a shmloader.SharedList."
    )


def _largest_part(value: Any) -> tuple[str, int]:
    path, size, above = "dataset", 0, {id(value)}
    while len(above) < _DEPTH and (parts := _named_parts(value, len(above) == 1)):
        sizes = {step: _size(part, set(above), _DEPTH) for step, part in parts.items()}
        step = max(sizes, key=sizes.__getitem__)
        if sizes[step] * 2 < size and not _is_dataset(parts[step]):
            break
        path, size, value = path + step, sizes[step], parts[step]
        above.add(id(value))
    return path, size


def _is_dataset(value: object) -> bool:
    return Dataset in type(value).__mro__


def _named_parts(value: Any, is_top: bool) -> dict[str, Any]:
    if type(value) in (list, tuple):
        are_datasets = value and _is_dataset(value[0])
        return {f"[{n}]": part for n, part in enumerate(value[:_FEW])} if are_datasets else {}
    shows_all = is_top or _is_dataset(value)
    attributes = getattr(value, "__dict__", {}).items()
    return {f".{name}": part for name, part in attributes if shows_all or name[:1] != "_"}


def _size(value: Any, seen: set[int], depth: int) -> int:
    """Leaves out the elements of tensors and arrays, which reading does not copy."""
    is_code = isinstance(value, (type, ModuleType, FunctionType, torch.Tensor))
    if is_code or id(value) in seen or not depth or len(seen) > _MOST_OBJECTS:
        return 0
    seen.add(id(value))
    parts, count = _some_parts(value)
    # Only the first page of a long string is written. A class's own __sizeof__ may read everything.
    is_plain = type(value) in (str, bytes, list, tuple, dict, set)
    own = min(sys.getsizeof(value), 4096) if is_plain else object.__sizeof__(value)
    return own + sum(_size(part, seen, depth - 1) for part in parts) * count // max(len(parts), 1)


def _some_parts(value: Any) -> tuple[list[Any], int]:
    """A sample of the objects that `value` refers to, and how many there are."""
    if isinstance(value, np.ndarray):
        value = value.flat if value.dtype == object else ()
    elif isinstance(value, (dict, set)) and len(value) > _FEW**2:
        values = value.values() if isinstance(value, dict) else ()
        first = [*itertools.islice(value, _FEW), *itertools.islice(values, _FEW)]
        return first, len(value) + len(values)
    elif not isinstance(value, (list, tuple)):
        value = gc.get_referents(value)
        return value, len(value)
    return list(value[:: max(len(value) // _FEW, 1)]), len(value)
