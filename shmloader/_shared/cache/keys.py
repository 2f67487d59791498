"""Turns a call's arguments into a text, which is the same in any process for equal arguments."""

from pathlib import PurePath
from typing import Any

import numpy as np


def key_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Raises TypeError for an argument that may hold more than its value shows."""
    if not kwargs:
        return ascii(_plain(args))
    return ascii(_plain(args)) + ascii(_plain(tuple(kwargs.items())))


def _plain(value: Any) -> Any:
    """A list stands for a value with a class: no argument can look like one."""
    kind = type(value)
    if kind is int or kind is str or kind is bool:
        return value
    if kind is tuple:
        return tuple(map(_plain, value))
    if isinstance(value, np.integer) and kind is not np.timedelta64:
        return int(value)
    if kind is np.str_:
        return str.__str__(value)  # NumPy's own may drop characters from the end.
    if isinstance(value, PurePath):
        return [kind.__name__, str(value)]
    if isinstance(value, tuple) and hasattr(kind, "_fields") and not getattr(value, "__dict__", 0):
        return [kind.__qualname__, _plain(kind._fields), *map(_plain, value)]
    raise TypeError(
        "a SharedCache's arguments must be ints, strings, paths or tuples of those, but got one "
        f"of type {kind.__qualname__}. Pass the sample's index or path, and give the function "
        "anything else through functools.partial or its own object."
    )
