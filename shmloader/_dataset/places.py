"""The places in which a program keeps global values, and how a worker reads and sets them."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from shmloader._dataset.contents import Contents
from shmloader._generators import set_state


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
    """Gives a place in a worker the trainer's value."""

    place: Place
    value: Any
    digest: bytes | None = None  # See `Contents.digest`.
    # The other globals that refer to the value or to a part of it, each with that part.
    aliases: tuple[tuple[Place, Any], ...] = ()

    def apply(self) -> Any:
        """Returns what the place now holds."""
        # If the worker's own import made an equal object, other objects may refer to that one.
        with contextlib.suppress(Exception):
            if self.digest:
                (contents := Contents()).dump(own := self.place.get())
                if contents.digest() == self.digest:
                    return own
        self.place.set(self.value)
        for place, part in self.aliases:
            if place.module in sys.modules:
                place.set(part)
        return self.value


def own_generator(place: Place, spare: Any, state: Any) -> Any:
    """A generator in this state: the worker's own if it has one, as a transform may hold that."""
    generator = own_or_new(place, lambda: spare, type(spare).__name__)
    set_state(generator, state)
    return generator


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
