"""Sends the classes and functions that a worker could not import, with cloudpickle's reducers.

Everything else goes by name, as on stock.
"""

import functools
from types import FunctionType
from typing import Any

from shmloader._compat import cloud, mp
from shmloader._dataset.contents import CachedFunction
from shmloader._dataset.files import Call
from shmloader._dataset.naming import ScriptName, is_found_by_name, worker_finds
from shmloader._dataset.places import Assignment, globals_of
from shmloader._dataset.used_globals import UsedGlobals, module_of


class DefinitionReducer:
    """Decides, for each class and function in one pickle, whether it goes by name or by value."""

    def __init__(self) -> None:
        self._cloud = cloud.CloudReducers()
        # The worker puts these in its `__main__`, so that it can send their instances back.
        self.names: dict[str, Any] = {}
        # These go by name, although no worker has yet said that it has them.
        self.untried: set[ScriptName] = set()
        self.globals = UsedGlobals(functools.partial(_goes_by_name, self.untried))

    def reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind in mp.COPYREG_REDUCERS:
            return NotImplemented
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is not FunctionType and kind is not CachedFunction and not issubclass(kind, type):
            return cloud.reduce_part(value)
        if _goes_by_name(self.untried, value):
            return NotImplemented
        if is_found_by_name(value) and "." not in value.__qualname__:
            self.names[value.__qualname__] = value
        if kind is CachedFunction:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is not FunctionType:
            return self._cloud.reduce_definition(value)
        self.globals.add(value)
        if not (module := module_of(value)):
            return self._cloud.reduce_definition(value)
        # Like a function with a name, it must see what worker_init_fn sets in that module. The
        # module's globals go with it, as unpickling the dataset may already call it.
        along = {
            it.place.path[0]: Call(Assignment.apply, it) for it in self.globals.take(only_of=module)
        }
        return self._cloud.reduce_into_module(value, (globals_of, (module,)), along)


def _goes_by_name(untried: set[ScriptName], value: Any) -> bool:
    if not is_found_by_name(value):
        return False
    if value.__module__ != "__main__":
        return True
    name = ScriptName.of(value.__qualname__.partition(".")[0])
    if (is_found := worker_finds(name)) is None:
        untried.add(name)
    return is_found is not False


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
