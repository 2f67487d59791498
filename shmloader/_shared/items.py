"""The pickle of one item of a SharedList."""

import functools
import io
import itertools
import operator
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from shmloader._dataset.naming import is_found_by_name

# Pickled out of band, this is one opcode, for which `reader` supplies the list of definitions.
_DEFINITIONS = pickle.PickleBuffer(bytearray(1))


class Definitions:
    """The classes and functions of a list's items that another process might not find by name.

    The list keeps them as objects, so that they reach a worker as the dataset's own do. In place of
    a private function of ours it keeps a string, as a stored list must not name that function.
    """

    def __init__(self) -> None:
        self.kept: list[Any] = []
        self._reduced: dict[Any, Any] = {}

    def reduce(self, value: Any) -> Any:
        if (reduced := self._reduced.get(value)) is None:
            reduced = NotImplemented
            name = _name_as_rebuilder(value)
            is_scripts = value.__module__ in ("__main__", "__mp_main__")
            if name or is_scripts or not is_found_by_name(value):
                reduced = operator.getitem, (_DEFINITIONS, len(self.kept))
                self.kept.append(name or value)
            self._reduced[value] = reduced
        return reduced


def reader(definitions: list[Any]) -> Callable[[Any], Any]:
    if not definitions:
        return pickle.loads
    found = [_rebuilders()[it] if type(it) is str else it for it in definitions]
    return functools.partial(pickle.loads, buffers=itertools.repeat(found))


def _rebuilders() -> dict[str, Any]:
    from shmloader._shared.lone_tensor import REBUILDERS

    return REBUILDERS


def _name_as_rebuilder(value: Any) -> str | None:
    if not str(value.__module__).startswith("shmloader._"):
        return None
    return next((name for name, it in _rebuilders().items() if it is value), None)


def write_item(item: object, file: io.BytesIO, definitions: Definitions) -> None:
    pickler = _Pickler(file, 5, buffer_callback=_is_in_band)
    pickler.definitions = definitions
    pickler.dump(item)


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _DEFINITIONS


class _Pickler(pickle.Pickler):
    definitions: Definitions

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType or (issubclass(kind, type) and value.__module__ != "builtins"):
            return self.definitions.reduce(value)
        # A program with no tensors need not wait for torch's import.
        if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
            from shmloader._shared.lone_tensor import reduce_lone_tensor

            return reduce_lone_tensor(value)
        return NotImplemented
