"""Gives a worker an object with the attributes that it once had. The trainer's is not changed."""

import contextlib
import pickle
from typing import Any

from shmloader._attributes import attributes


class _Husk:
    pass


class Earlier:
    def __init__(self, owner: Any, values: dict[str, Any]) -> None:
        self._owner, self._values = owner, values

    def has_changed(self) -> bool:
        now, then = vars(self._owner).copy(), self._values
        return now.keys() != then.keys() or any(now[name] is not then[name] for name in then)

    def apply(self) -> None:
        """In a forked worker."""
        now = vars(self._owner)
        self._replaced = now.copy()  # Freeing these would run the trainer's finalisers.
        now.clear()
        now.update(self._values)

    def reduce(self) -> Any:
        """For a pickle."""
        stand_in = object.__new__(type(self._owner))
        try:
            for name in attributes(self._owner).keys() - vars(self._owner).keys():
                with contextlib.suppress(AttributeError):  # A slot may be empty.
                    object.__setattr__(stand_in, name, getattr(self._owner, name))
            vars(stand_in).update(self._values)
            return stand_in.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        finally:
            _disarm(stand_in)


def _disarm(stand_in: Any) -> None:
    """Its class's `__del__` must close nothing of the trainer's, so give it a class without one."""
    for cls in (*type(stand_in).__mro__, _Husk):
        with contextlib.suppress(TypeError):  # Only a class with the same layout will do.
            if not hasattr(cls, "__del__"):
                object.__setattr__(stand_in, "__class__", cls)
                return
