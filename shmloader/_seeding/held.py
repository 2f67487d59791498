"""Finds the generators that a dataset holds, or that its code names as global variables."""

import collections
import contextlib
import functools
import operator
from collections.abc import Iterator
from time import perf_counter
from types import FunctionType, MethodType, ModuleType
from typing import Any

from shmloader._attributes import functions_of, names_in
from shmloader._compat import cloud
from shmloader._dataset.origins import Origin, origin_of
from shmloader._generators import GLOBAL, is_generator
from shmloader._seeding.walk import (
    MOST_ITEMS,
    NOT_ENTERED,
    SCALARS,
    class_attributes,
    forget_classes,
    own_and_inherited,
    walk,
)

_CODE = (FunctionType, staticmethod, classmethod, property, functools.cached_property)
# Walking again with no sign of a change may take one part in so many of a worker's time.
_WALK_SHARE = 50


def generators_of(dataset: Any, collate: Any, without: Any = None) -> dict[str, Any]:
    """By path, all but the libraries' global generators. `without` is not entered."""
    return _generators_among(_held_by(dataset, collate, without))


def _generators_among(found: dict[str, Any]) -> dict[str, Any]:
    generators = ((path, it) for path, it in found.items() if is_generator(it))
    return {path: it for path, it in generators if it not in GLOBAL.values()}


def _held_by(dataset: Any, collate: Any, without: Any = None) -> dict[str, Any]:
    forget_classes()
    seen = collections.ChainMap({id(without): without})
    roots = {"dataset": dataset, "collate_fn": collate}
    found: dict[str, Any] = {}
    # What they hold comes first, so that its paths do not depend on which globals a worker has.
    while more := walk(roots, own_and_inherited, seen):
        found |= more
        roots = {path: it for code in _code_of(more) for path, it in _globals_named_by(code)}
        for path, it in more.items():
            roots |= {f"{path}.{name}": part for name, part in _settings_in(it).items()}
    return found


def _settings_in(value: Any) -> dict[str, Any]:
    """The attributes of one of the program's classes."""
    if issubclass(type(value), type):
        with contextlib.suppress(Exception):  # Its metaclass may refuse anything.
            return class_attributes(value) if _is_programs(value) else {}
    return {}


def _is_programs(code: Any) -> bool:
    return origin_of(getattr(code, "__module__", None) or "builtins") is Origin.PROGRAM


def _code_of(found: dict[str, Any]) -> Iterator[FunctionType]:
    """The program's own functions among these objects, and the methods of their classes."""
    kinds = {id(kind): kind for kind in map(_class_of, found.values())}.values()
    classes = {id(cls): cls for kind in kinds for cls in kind.__mro__}.values()
    members = [it.__func__ if type(it) is MethodType else it for it in found.values()]
    for cls in filter(_is_programs, classes):
        members += [member for name, member in vars(cls).items() if name != "__init__"]
    for member in members:
        if issubclass(type(member), _CODE):
            yield from filter(_is_programs, functions_of(member))


def _class_of(value: Any) -> Any:
    return value if issubclass(type(value), type) else type(value)


def _globals_named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Such as a transform that is made at the top of the script, or `conf.TRANSFORM`."""
    code = function.__code__
    for path, value in _named_in(function.__globals__, cloud.globals_named_in(code)):
        if type(value) is not ModuleType:
            yield path, value
        elif origin_of(value.__name__) is Origin.PROGRAM:
            yield from _named_in(vars(value), set(names_in(code)))


def _named_in(table: dict[str, Any], names: Any) -> list[tuple[str, Any]]:
    module = str(table.get("__name__")).replace("__mp_main__", "__main__")
    return [(f"{module}.{name}", table[name]) for name in sorted(names) if name in table]


class Parts:
    """`generators_of` for the parts of a ConcatDataset, which often share a large transform."""

    def __init__(self) -> None:
        # By id: an object, its generators, and whether a part that has it had been called by then.
        self._known: dict[int, tuple[Any, dict[str, Any], bool]] = {}
        self._met: dict[int, Any] = {}  # Every generator so far, by id.

    def generators_of(self, part: Any, has_been_called: bool) -> dict[str, Any]:
        if isinstance(part, (list, tuple, dict)):
            return generators_of(part, None)
        found = self._search(part, has_been_called)
        new = {key for key in found if key not in self._met} if has_been_called else set()
        if new and not new <= set(map(id, own_and_inherited(part).values())):
            # The call may have put its generator in a shared object too, under a shorter path.
            self._known.clear()
            found = self._search(part, has_been_called)
        self._met |= found
        return dict(found.values())

    def _search(self, part: Any, has_been_called: bool) -> dict[int, tuple[str, Any]]:
        """By id, each generator with its shortest path.

        A longer one may lead through a shared object that differs between workers.
        """
        ways: list[tuple[str, str, Any]] = []
        for name, value in (own_and_inherited(part) | {"__class__": type(part)}).items():
            if type(value) is MethodType and value.__self__ is part:
                value = value.__func__  # Or the search would go through the whole part again.
            if type(value) in SCALARS:
                continue
            _, found, is_final = self._known.get(id(value), (value, {}, False))
            if not is_final:
                found = generators_of(value, None)
                self._known[id(value)] = value, found, has_been_called
            ways += [(name, path, generator) for path, generator in found.items()]
        ways.sort(key=lambda way: len(way[1]), reverse=True)
        return {id(it): (f"{name}/{path}", it) for name, path, it in ways}


class HeldGenerators:
    """`generators_of`, kept up to date.

    It walks again at once if an attribute or an item has got a value of another type, or another
    generator. To find a generator that is put anywhere else, it also walks again now and then.
    """

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._holders = dataset, collate
        self._walk()

    def _walk(self) -> None:
        began, found = perf_counter(), _held_by(*self._holders)
        self._generators = _generators_among(found)
        self._ids = set(map(id, self._generators.values()))
        owners = {id(it): it for part in found.values() for it in (part, type(part))}.values()
        self._tables = [table for owner in owners if (table := _table_of(owner)) is not None]
        self._marks = self._marks_now()
        self._next_walk = began + (perf_counter() - began) * _WALK_SHARE

    def _marks_now(self) -> list[Any]:
        tables = (list(it if type(it) is list else it.values()) for it in self._tables)
        values = (it for table in tables for it in table if it is None or type(it) not in SCALARS)
        return [it if id(it) in self._ids else type(it) for it in values]

    def walk_next_time(self) -> None:
        self._next_walk = 0.0

    def now(self) -> dict[str, Any]:
        marks = self._marks_now()
        is_same = len(marks) == len(self._marks) and all(map(operator.is_, marks, self._marks))
        if not is_same or perf_counter() >= self._next_walk:
            self._walk()
        return self._generators


def _table_of(owner: Any) -> Any:
    """The list, the dict or the attributes into which a generator could be put."""
    if type(owner) in (list, dict, collections.defaultdict, collections.OrderedDict):
        return owner if len(owner) <= MOST_ITEMS else None
    with contextlib.suppress(Exception):  # An object of the user's may refuse anything.
        if issubclass(type(owner), type):
            return vars(owner) if class_attributes(owner) else None
        if not issubclass(type(owner), NOT_ENTERED) and type(table := vars(owner)) is dict:
            return table
    return None
