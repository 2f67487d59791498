"""The places in which a program keeps global values, and how a worker reads and sets them."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple


class Place(NamedTuple):
    """A module's global, or an attribute or an item of one, such as `conf.Settings.scale`."""

    module: str
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join(self.path if self.module == "__main__" else (self.module, *self.path))

    def child(self, name: str) -> "Place":
        return Place(self.module, (*self.path, name))

    def get(self) -> Any:
        value: Any = globals_of(self.module)
        for name in self.path:
            value = value[name] if isinstance(value, dict) else getattr(value, name)
        return value

    def set(self, value: Any) -> None:
        """Does nothing if this process lacks the object that the place is in."""
        with contextlib.suppress(KeyError, AttributeError):
            holder, name = Place(self.module, self.path[:-1]).get(), self.path[-1]
            if isinstance(holder, dict):
                holder[name] = value
            elif not hasattr(holder, name) or inspect.getattr_static(holder, name) is not value:
                setattr(holder, name, value)


class Assignment(NamedTuple):
    place: Place
    value: Any
    # Whether the place is only another name of an object that is used elsewhere.
    is_alias: bool = False


def assign(assignments: list[Assignment]) -> None:
    for place, value, is_alias in assignments:
        if not is_alias or place.module in sys.modules:
            place.set(value)


def own_or_new(place: Place, make: Callable[[], object], class_name: str) -> object:
    """For an object with no state to send, such as a lock or a sentinel."""
    with contextlib.suppress(KeyError, AttributeError):
        if type(own := place.get()).__name__ == class_name:
            return own
    return make()


def globals_of(name: str) -> dict[str, Any]:
    names = vars(importlib.import_module(name))
    if name == "__main__":
        # A worker's `__main__` has only a copy of the globals that the script's functions use.
        classes = [it for it in names.values() if issubclass(type(it), type)]
        for function in [*names.values(), *(it for cls in classes for it in vars(cls).values())]:
            if type(function) is FunctionType:
                own: dict[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
                if own.get("__name__") == "__mp_main__":
                    return own
    return names
