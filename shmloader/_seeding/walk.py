"""Finds the objects that a dataset holds, each under a path that is the same in any process."""

import collections
import contextlib
import functools
import itertools
import logging
import threading
from collections.abc import Callable
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from shmloader._attributes import attributes
from shmloader._generators import is_generator

# A longer list or dict holds samples, unless a few of its items show otherwise.
_PROBES = 8
MOST_ITEMS = 100
_MOST_STEPS = 10_000  # Into a dict, which has no way to skip items.
_MOST_DEPTH = 64
SCALARS = {type(None), bool, int, float, complex, str, bytes}
# These lead to the whole process.
NOT_ENTERED = (ModuleType, type, logging.Logger, threading.Thread)

Attributes = Callable[[Any], dict[str, Any]]
Seen = collections.ChainMap[int, Any]


def own_and_inherited(value: Any) -> dict[str, Any]:
    """MONAI keeps a generator in a class."""
    return class_attributes(type(value)) | attributes(value)


def class_attributes(cls: type) -> dict[str, Any]:
    return {name: getattr(cls, name, None) for name in _data_names(cls)}


@functools.lru_cache(1024)
def _data_names(cls: type) -> list[str]:
    members = {name: it for base in cls.__mro__[::-1] for name, it in vars(base).items()}
    return [
        name
        for name, it in members.items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(it), "__get__"))
    ]


def forget_classes() -> None:
    """Call this before a search, as a class may have got an attribute since the last one."""
    _data_names.cache_clear()


def walk(
    roots: dict[str, Any], attributes_of: Attributes, seen: Seen | None = None
) -> dict[str, Any]:
    """Each object that is not in `seen` once, under its shortest path."""
    return _walk(roots, attributes_of, collections.ChainMap() if seen is None else seen)


def _walk(roots: dict[str, Any], attributes_of: Attributes, seen: Seen) -> dict[str, Any]:
    found = {}
    waiting = collections.deque((path, value, 0) for path, value in roots.items())
    while waiting:
        path, value, depth = waiting.popleft()
        if type(value) in SCALARS or id(value) in seen:
            continue
        found[path] = seen[id(value)] = value
        if depth < _MOST_DEPTH and not (
            issubclass(type(value), NOT_ENTERED) or is_generator(value)
        ):
            with contextlib.suppress(Exception):  # An object of the user's may refuse anything.
                parts = _parts(value, attributes_of) | _items(value, attributes_of, seen)
                waiting.extend((path + step, part, depth + 1) for step, part in parts.items())
    return found


def _parts(value: Any, attributes_of: Attributes) -> dict[str, Any]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return {}
    if kind is FunctionType:
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        named = cells | {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    elif kind is CellType:
        return {"'s value": value.cell_contents}
    elif kind in (MethodType, BuiltinMethodType):
        named = {"__self__": value.__self__}
    elif kind is functools.partial:
        named = {"func": value.func, "args": value.args, "keywords": value.keywords}
    else:
        named = attributes_of(value)
    return {f".{name}": part for name, part in named.items()}


def _generator_ids(item: Any, attributes_of: Attributes, seen: Seen) -> set[int]:
    held = _walk({"": item}, attributes_of, seen.new_child())
    return {id(it) for it in held.values() if is_generator(it)}


def _probes(value: Any, base: Any, count: int) -> list[Any]:
    """A few items. A forked worker copies the page of each object that it steps over."""
    if base is not dict:
        return [base.__getitem__(value, (count - 1) * n // _PROBES) for n in range(_PROBES + 1)]
    values, reach = dict.values(value), min(count, _MOST_STEPS)
    spaced = itertools.islice(values, 0, reach, (reach - 1) // _PROBES)
    ends = (itertools.islice(end, _PROBES // 2) for end in (values, reversed(values)))
    return [*spaced, *itertools.chain(*ends)]


def _items(value: Any, attributes_of: Attributes, seen: Seen) -> dict[str, Any]:
    # Through the built-in types' own methods: a subclass may load a sample for each item.
    base: Any = next((it for it in (dict, list, tuple) if issubclass(type(value), it)), None)
    if base is None:
        return {}
    items = dict.values if base is dict else base.__iter__
    count = base.__len__(value)
    if count > MOST_ITEMS and not issubclass(type(next(iter(items(value)))), Dataset):
        probes = _probes(value, base, count)
        first, *others = (_generator_ids(it, attributes_of, seen) for it in probes)
        # Records may all share one transform.
        count = count if any(it - first for it in others) else int(bool(first))
    keys = dict.keys(value) if base is dict else range(base.__len__(value))
    return {
        f"[{key!r}]" if type(key) in SCALARS else f"[item {number}]": item
        for number, key, item in zip(range(count), keys, items(value), strict=False)
    }
