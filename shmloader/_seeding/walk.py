"""Finds the objects that a dataset holds, each under a path that is the same in any process."""

import collections
import contextlib
import functools
import itertools
import logging
import operator
import threading
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from shmloader._attributes import attributes, functions_of, names_in
from shmloader._dataset.origins import Origin, origin_of
from shmloader._generators import GLOBAL, is_generator

# A longer list or dict holds samples, unless its first items show otherwise.
_MOST_ITEMS = 100
_MOST_DEPTH = 64
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
# These lead to the whole process.
_NOT_ENTERED = (ModuleType, type, logging.Logger, threading.Thread)

_CODE = (FunctionType, staticmethod, classmethod, property, functools.cached_property)

Attributes = Callable[[Any], dict[str, Any]]
_Seen = collections.ChainMap[int, Any]


def generators_of(dataset: Any, collate: Any, without: Any = None) -> dict[str, Any]:
    """By path, the generators that these hold or name. `without` is not entered."""
    return _generators_among(_held_by(dataset, collate, without))


def _held_by(dataset: Any, collate: Any, without: Any = None) -> dict[str, Any]:
    seen = collections.ChainMap({id(without): without})
    roots = {"dataset": dataset, "collate_fn": collate}
    found: dict[str, Any] = {}
    # What they hold comes first, so that its paths do not depend on which globals a worker has.
    while more := _walk(roots, own_and_inherited, seen):
        found |= more
        roots = {path: it for code in _code_of(more) for path, it in _globals_named_by(code)}
    return found


def _code_of(found: dict[str, Any]) -> Iterator[FunctionType]:
    """The program's own functions among these objects, and the methods of their classes."""
    classes = {id(cls): cls for it in found.values() for cls in type(it).__mro__}.values()
    members = [
        *(it.__func__ if type(it) is MethodType else it for it in found.values()),
        *(
            member
            for cls in classes
            if origin_of(cls.__module__) is Origin.PROGRAM
            for name, member in vars(cls).items()
            if name != "__init__"
        ),
    ]
    for member in members:
        if issubclass(type(member), _CODE):
            own = functions_of(member)
            yield from (it for it in own if origin_of(it.__module__) is Origin.PROGRAM)


def _globals_named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Such as a transform that is made at the top of the script, or `conf.TRANSFORM`."""
    names, tables = sorted(set(names_in(function.__code__))), [function.__globals__]
    for table in tables:
        module = str(table.get("__name__")).replace("__mp_main__", "__main__")
        for name in filter(table.__contains__, names):
            if type(value := table[name]) is not ModuleType:
                yield f"{module}.{name}", value
            elif origin_of(value.__name__) is Origin.PROGRAM and table is tables[0]:
                tables.append(vars(value))


def _generators_among(found: dict[str, Any]) -> dict[str, Any]:
    generators = ((path, it) for path, it in found.items() if is_generator(it))
    return {path: it for path, it in generators if it not in GLOBAL.values()}


class HeldGenerators:
    """`generators_of`, which walks again only if an attribute or an item has been replaced."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._holders = dataset, collate
        self._walk()

    def _walk(self) -> None:
        found = _held_by(*self._holders)
        self._generators = _generators_among(found)
        owners = {id(it): it for part in found.values() for it in (part, type(part))}.values()
        self._tables = [table for owner in owners if (table := _table_of(owner)) is not None]
        self._marks = self._marks_now()

    def _marks_now(self) -> list[Any]:
        tables = (list(it if type(it) is list else it.values()) for it in self._tables)
        return [it for table in tables for it in table if type(it) not in _SCALARS or it is None]

    def now(self) -> dict[str, Any]:
        marks = self._marks_now()
        if len(marks) != len(self._marks) or not all(map(operator.is_, marks, self._marks)):
            self._walk()
        return self._generators


def _table_of(owner: Any) -> Any:
    """The list, the dict or the attributes into which a generator could be put."""
    if type(owner) in (list, dict):
        return owner if len(owner) <= _MOST_ITEMS else None
    if isinstance(owner, type):
        return vars(owner) if _data_names(owner) else None
    with contextlib.suppress(Exception):
        if not issubclass(type(owner), _NOT_ENTERED) and type(table := vars(owner)) is dict:
            return table
    return None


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


def walk(roots: dict[str, Any], attributes_of: Attributes) -> dict[str, Any]:
    """Each object once, under its shortest path."""
    return _walk(roots, attributes_of, collections.ChainMap())


def _walk(roots: dict[str, Any], attributes_of: Attributes, seen: _Seen) -> dict[str, Any]:
    found = {}
    waiting = collections.deque((path, value, 0) for path, value in roots.items())
    while waiting:
        path, value, depth = waiting.popleft()
        if type(value) in _SCALARS or id(value) in seen:
            continue
        found[path] = seen[id(value)] = value
        if depth < _MOST_DEPTH and not (
            issubclass(type(value), _NOT_ENTERED) or is_generator(value)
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


def _items(value: Any, attributes_of: Attributes, seen: _Seen) -> dict[str, Any]:
    # Through the built-in types' own methods: a subclass may load a sample for each item.
    base: Any = next((it for it in (dict, list, tuple) if issubclass(type(value), it)), None)
    if base is None:
        return {}
    items = dict.values if base is dict else base.__iter__
    count = base.__len__(value)
    if count > _MOST_ITEMS and not issubclass(type(next(iter(items(value)))), Dataset):
        first, second = (
            set(
                map(
                    id, _generators_among(_walk({"": it}, attributes_of, seen.new_child())).values()
                )
            )
            for it in itertools.islice(items(value), 2)
        )
        count = count if second - first else int(bool(first))  # Records may share one transform.
    keys = dict.keys(value) if base is dict else range(base.__len__(value))
    return {
        f"[{key!r}]" if type(key) in _SCALARS else f"[item {number}]": item
        for number, key, item in zip(range(count), keys, items(value), strict=False)
    }
