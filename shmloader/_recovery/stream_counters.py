"""The counters that a stream keeps from one epoch to the next, as WebDataset's shuffles do."""

import pickle
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

_DEPTH, _MOST_PARTS = 5, 32


class StreamCounters:
    """The int attributes of a dataset and of its parts, from when a worker has started."""

    def __init__(self, dataset: Any) -> None:
        found = _int_attributes("dataset", dataset, _DEPTH, set())
        self._slots = {path: (owner, name, owner[name]) for path, owner, name in found}

    def save(self) -> bytes:
        now = ((path, owner.get(name), first) for path, (owner, name, first) in self._slots.items())
        return pickle.dumps({path: n for path, n, first in now if type(n) is int and n != first})

    def restore(self, saved: bytes) -> list[str]:
        """Returns the paths that are not restored. Such a number may describe a cache we lack."""
        changed = pickle.loads(saved)
        for path in list(changed):
            if path in self._slots and "epoch" in self._slots[path][1].lower():
                owner, name, _ = self._slots[path]
                owner[name] = changed.pop(path)
        return list(changed)


def _int_attributes(
    path: str, value: Any, depth: int, seen: set[int]
) -> Iterator[tuple[str, dict[str, Any], str]]:
    if not depth or id(value) in seen or isinstance(value, (type, ModuleType, FunctionType)):
        return
    seen.add(id(value))
    if type(value) in (list, tuple):
        for number, part in enumerate(value[:_MOST_PARTS]):
            yield from _int_attributes(f"{path}[{number}]", part, depth - 1, seen)
    elif type(attributes := getattr(value, "__dict__", None)) is dict:
        for name, part in list(attributes.items())[:_MOST_PARTS]:
            if type(part) is int:
                yield f"{path}.{name}", attributes, name
            else:
                yield from _int_attributes(f"{path}.{name}", part, depth - 1, seen)
