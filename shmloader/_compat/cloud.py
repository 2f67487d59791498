"""cloudpickle's reducers, for use by another pickler."""

import io
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

_PARTS = dict(cloudpickle.Pickler.dispatch_table)
del _PARTS[io.TextIOWrapper]  # It would send the file's text.


def reduce_part(value: Any) -> Any:
    """What a definition is made of: code, a cell, a module, a property and so on."""
    reducer = _PARTS.get(type(value))
    return reducer(value) if reducer else NotImplemented


def globals_named_in(code: CodeType) -> set[str]:
    return set(cloudpickle.cloudpickle._extract_code_globals(code))


class _Globals(dict[str, Any]):
    """Stands for a module's globals in a function's reduction."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class CloudReducers:
    """For one pickle. Functions that share their globals still do so when they are loaded."""

    def __init__(self) -> None:
        self._pickler = cloudpickle.Pickler(io.BytesIO())

    def reduce_definition(self, value: Any) -> Any:
        """A class or a function."""
        return self._pickler.reducer_override(value)

    def reduce_into_module(
        self,
        function: FunctionType,
        to_globals: tuple[Any, ...],
        goes_along: dict[str, Any],
    ) -> Any:
        """`to_globals` is a reduction that gives the function's globals where it is loaded.

        Of the globals that the function uses, only those in `goes_along` are set there.
        """
        self._pickler.globals_ref.setdefault(id(function.__globals__), _Globals(to_globals))
        reduced = self.reduce_definition(function)
        reduced[2][1]["__globals__"] = goes_along
        return reduced
