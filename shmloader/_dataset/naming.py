"""Which classes and functions a new process can look up by name.

For those of the script, only a worker that has imported the script can tell. So the first workers
are asked, and their answer holds for the rest of the program.
"""

import contextlib
import functools
import importlib
import sys
from types import FunctionType
from typing import Any, NamedTuple

from shmloader._compat.mp import script_is_imported


def is_found_by_name(value: Any) -> bool:
    """Whether this process finds the class or function under its own name."""
    with contextlib.suppress(Exception):
        # As pickle does. NumPy names `numpy.rec` as a class's module before it has imported that.
        module = sys.modules.get(value.__module__) or importlib.import_module(value.__module__)
        return functools.reduce(getattr, value.__qualname__.split("."), module) is value
    return False


class ScriptName(NamedTuple):
    """A class or function at the top level of the script."""

    name: str
    # The line of the function, or of each method. A script may define one name twice.
    lines: frozenset[tuple[str, int]]

    @staticmethod
    def of(name: str) -> "ScriptName":
        value = getattr(sys.modules["__main__"], name)
        parts = list(vars(value).values()) if issubclass(type(value), type) else [value]
        own = (it for it in parts if type(it) is FunctionType)
        lines = {
            (it.__name__, it.__code__.co_firstlineno)
            for it in own
            if it.__qualname__.partition(".")[0] == name
            and it.__globals__.get("__name__") in ("__main__", "__mp_main__")
        }
        return ScriptName(name, frozenset(lines))

    def is_here(self) -> bool:
        """In a worker: whether the name stands for the same definition as in the trainer."""
        if getattr(sys.modules["__main__"], self.name, None) is None:
            return False
        own = dict(ScriptName.of(self.name).lines)
        return all(own.get(function, line) == line for function, line in self.lines)


# Whether workers have each name.
_answers: dict[ScriptName, bool] = {}


def worker_finds(name: ScriptName) -> bool | None:
    """None if no worker has been asked."""
    return _answers.get(name) if script_is_imported() else False


class Question(NamedTuple):
    """Asks a worker which of the script's names it has. Its dataset's pickle needs some of them."""

    names: list[ScriptName]
    needed: set[ScriptName]

    @staticmethod
    def about(needed: set[ScriptName]) -> "Question":
        """It asks for all names, as a class that goes by value brings those that it uses."""
        script = vars(sys.modules["__main__"]).copy()
        names = [name for name, it in script.items() if issubclass(type(it), (type, FunctionType))]
        return Question(
            list({*map(ScriptName.of, names), *needed} - _answers.keys() | needed), needed
        )

    def answer(self) -> str:
        """In the worker: a digit for each name."""
        return "".join("01"[name.is_here()] for name in self.names)

    def is_met_by(self, answer: str) -> bool:
        return all(
            it == "1" for name, it in zip(self.names, answer, strict=True) if name in self.needed
        )

    def remember(self, answer: str) -> None:
        _answers.update((name, it == "1") for name, it in zip(self.names, answer, strict=True))
