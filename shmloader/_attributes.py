"""What an object of the user's holds, whether it keeps that in a dict or in slots."""

import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


def attributes(value: Any) -> dict[str, Any]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    names = [*getattr(value, "__dict__", ()), *(it for it in slots if it[:2] != "__")]
    return {name: getattr(value, name, None) for name in names}


def reachable(value: Any) -> dict[int, Any]:
    """By id, the value and what it leads to through dicts, lists, tuples and `__dict__`."""
    found, waiting = {}, [value]
    while waiting:
        part = waiting.pop()
        if id(part) in found or isinstance(part, (int, str, type, FunctionType, ModuleType)):
            continue
        found[id(part)] = part
        if isinstance(part, (dict, list, tuple)):
            waiting.extend(part.values() if isinstance(part, dict) else part)
        if hasattr(part, "__dict__"):
            waiting.append(vars(part))
    return found


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and the attributes that a function names."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)


def functions_of(member: Any) -> list[FunctionType]:
    """The functions behind a method, a property or the like."""
    kinds = (staticmethod, classmethod, property, functools.cached_property)
    if isinstance(member, kinds):
        parts = [getattr(member, name, None) for name in ("__func__", "fget", "func")]
    else:
        parts = [member]
    return [it for it in parts if type(it) is FunctionType]
