"""Finds the global values that a function uses, so that a worker can be sent the trainer's.

A function that goes by value has to see what it would in a forked worker. It uses its own globals,
the attributes that it names of modules and classes, and what the functions of the script or of its
own module use when it calls them. Every such value is sent. A function of another module is not
followed: that module may have state which only works as a whole, so the worker has its own.
"""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch.multiprocessing.reductions import StorageWeakRef

from shmloader._attributes import functions_of, names_in
from shmloader._compat import cloud
from shmloader._dataset.contents import CODE, CachedFunction, Contents
from shmloader._dataset.files import Call
from shmloader._dataset.origins import Origin, origin_of
from shmloader._dataset.places import Assignment, Place, own_generator, own_or_new
from shmloader._generators import get_state, is_generator

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
# These have nothing that another process could use, so the worker keeps its own.
_PER_PROCESS: dict[type, Callable[[], object]] = {
    type(make()): make for make in (threading.Lock, threading.RLock, threading.local)
}
# A function with one of these names may use any attribute of the modules and classes that it names.
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter"}


class _Holder(NamedTuple):
    """A module or a class, or an object that cannot be sent whole."""

    place: Place
    parts: Mapping[str, Any]
    is_direct: bool  # Whether a function that goes by value names it.


class UsedGlobals:
    """For one pickle. `goes_by_name` says whether a worker can look a class or a function up."""

    def __init__(self, goes_by_name: Callable[[Any], bool]) -> None:
        self._goes_by_name = goes_by_name
        self._new: list[Assignment] = []
        self._places: dict[Place, bool] = {}  # Those looked at, and whether as a direct use.
        self._own_modules = {"__main__"}  # And those of the program that a function by value is in.
        self._followed: dict[int, Any] = {}
        self._holders: dict[tuple[Place, bool], _Holder] = {}
        # The names in all the code that was followed, and in that which goes by value.
        self._names: set[str] = set()
        self._direct_names: set[str] = set()
        self._used_whole: set[Place] = set()  # See `_ANY_ATTRIBUTE`.
        # These are in globals, so each worker must have its own, as under fork.
        self.storages: set[StorageWeakRef] = set()
        # By id, the objects that stand for the worker's own.
        self.stand_ins: dict[int, Call] = {}

    def add(self, function: FunctionType) -> None:
        """Call this for each function that goes by value. Raises if a global cannot be sent."""
        if (module := module_of(function)) and origin_of(module) is Origin.PROGRAM:
            self._own_modules.add(module)
        self._follow_function(function, is_direct=True)
        looked_at = -1
        while looked_at != (
            looked_at := len(self._places) + len(self._followed) + len(self._names)
        ):
            for holder in list(self._holders.values()):
                self._use_parts(holder)

    def take(self, only_of: str | None = None) -> list[Assignment]:
        """The assignments that have not been taken: all, or those to one module's globals."""
        taken: list[Assignment] = []
        left: list[Assignment] = []
        for it in self._new:
            is_wanted = only_of is None or (it.place.module, len(it.place.path)) == (only_of, 1)
            (taken if is_wanted else left).append(it)
        self._new = left
        return taken

    def _follow_function(self, function: FunctionType, is_direct: bool) -> None:
        names = set(names_in(function.__code__))
        self._names |= names
        self._direct_names |= names if is_direct else set()
        module = module_of(function)
        for name in cloud.globals_named_in(function.__code__) & function.__globals__.keys():
            value = function.__globals__[name]
            if names & _ANY_ATTRIBUTE and isinstance(value, (type, ModuleType)):
                self._used_whole.add(_place_of(value))
            if module:
                self._use(Place(module, (name,)), value, is_direct)
        for name in names & sys.modules.keys():  # It may import these as it runs.
            if origin_of(name) is Origin.PROGRAM:
                self._follow(sys.modules[name], False)
        carried = function.__closure__, function.__defaults__, function.__kwdefaults__
        self._look_inside(carried)
        if module and not is_direct and self._goes_by_name(function):
            place = _place_of(function)
            for name in ("__defaults__", "__kwdefaults__"):
                if defaults := getattr(function, name):
                    self._use(place.child(name), defaults, False)

    def _follow(self, code: Any, is_direct: bool) -> None:
        if isinstance(code, ModuleType):
            if sys.modules.get(code.__name__) is code:
                self._hold(_place_of(code), vars(code), is_direct)
        elif isinstance(code, type):
            for cls in filter(self._goes_by_name, code.__mro__):
                if origin_of(cls.__module__) is not Origin.RUNTIME:
                    self._hold(_place_of(cls), vars(cls), is_direct)
        elif id(code) not in self._followed:
            self._followed[id(code)] = code
            if isinstance(code, CachedFunction):
                self._look_inside(code.__wrapped__)
            elif code.__globals__.get("__name__") in self._own_modules:
                self._follow_function(code, is_direct=False)
            elif code.__module__ == "__main__":  # A library's decorator wraps it.
                self._look_inside(vars(code).get("__wrapped__"))

    def _hold(self, place: Place, parts: Mapping[str, Any], is_direct: bool) -> None:
        self._holders[place, is_direct] = _Holder(place, parts, is_direct)

    def _use_parts(self, holder: _Holder) -> None:
        origin = origin_of(holder.place.module)
        uses_any = origin is Origin.PROGRAM and holder.place in self._used_whole
        for name, value in list(holder.parts.items()):
            is_special = name.startswith("__") and name.endswith("__")
            if not (is_special or uses_any or name in self._names):
                continue
            place, is_direct = (
                holder.place.child(name),
                holder.is_direct and name in self._direct_names,
            )
            if is_direct and origin is Origin.PROGRAM and isinstance(value, classmethod):
                # It reads the attributes of the class through `cls`.
                names = {it for method in functions_of(value) for it in names_in(method.__code__)}
                self._names |= names
                self._direct_names |= names
            is_descriptor = hasattr(type(value), "__get__") and not isinstance(value, CODE)
            if is_special or (is_descriptor and holder.place.path):
                for function in functions_of(value):
                    self._follow(function, False)
            elif (
                origin is not Origin.PROGRAM and isinstance(value, CODE) and not _is_programs(value)
            ):
                self._follow(value, is_direct)
            elif origin is not Origin.RUNTIME or type(value) in _SCALARS:
                self._use(place, value, is_direct)

    def _use(self, place: Place, value: Any, is_direct: bool) -> None:
        is_new = place not in self._places
        if not is_new and self._places[place] >= is_direct:
            return
        self._places[place] = is_direct
        if make := _PER_PROCESS.get(type(value)):
            value = Call(own_or_new, place, make, type(value).__name__)
        elif type(value) not in _SCALARS and not self._finds_stand_in(value, Origin.RUNTIME):
            try:
                contents = self._contents_of(value, is_direct)
            except Exception as error:
                if not self._finds_stand_in(value, Origin.INSTALLED):
                    self._do_without(place, value, is_direct, error)
                    return
            else:
                self._new += [self._assignment(place, value, contents)] * is_new
                return
        self._new += [Assignment(place, self.stand_ins.get(id(value), value))] * is_new

    def _do_without(self, place: Place, value: Any, is_direct: bool, error: Exception) -> None:
        """For a value that cannot be pickled."""
        if is_direct:
            raise TypeError(f"it uses the global {place}, and {error}") from error
        # Only functions with names use it, and those have the worker's own on stock too.
        if isinstance(value, dict):
            for name in [key for key in value if type(key) is str]:
                self._use(place.child(name), value[name], False)
        else:
            self._hold(place, getattr(value, "__dict__", {}), False)
            self._follow(type(value), False)

    def _assignment(self, place: Place, value: Any, contents: Contents) -> Assignment:
        """An object that has several names must still be one object in the worker."""
        self.storages.update(map(StorageWeakRef, contents.storages))
        parts, aliases = contents.objects(), []
        for key in parts.keys() & self._homes.keys():
            part, homes = parts[key], self._homes[key]
            if self._finds_stand_in(part, Origin.RUNTIME):
                continue
            if is_generator(part):
                own = Call(own_generator, homes[0], copy.deepcopy(part), get_state(part))
                self.stand_ins.setdefault(key, own)
            elif _has_no_state(part):
                blank = functools.partial(_blank, type(part))
                self.stand_ins.setdefault(
                    key, Call(own_or_new, homes[0], blank, type(part).__name__)
                )
            aliases += [(home, part) for home in homes if home != place]
        can_be_own = id(value) not in self.stand_ins and all(map(self._has_a_name, contents.code))
        return Assignment(place, value, contents.digest() if can_be_own else None, tuple(aliases))

    def _has_a_name(self, code: Any) -> bool:
        return isinstance(code, ModuleType) or self._goes_by_name(code)

    def _finds_stand_in(self, value: Any, origin: Origin) -> bool:
        for home in self._homes.get(id(value), ()):
            if origin_of(home.module) is origin:
                self.stand_ins.setdefault(id(value), Call(Place.get, home))
                return True
        return False

    @functools.cached_property
    def _homes(self) -> dict[int, list[Place]]:
        """By id, the globals of all modules that refer to each object which could change."""
        homes: dict[int, list[Place]] = {}
        for module, held in sys.modules.copy().items():
            # A shell keeps its last result in builtins, and its last error in sys.
            if type(held) is ModuleType and module not in ("builtins", "__mp_main__"):
                for name, value in vars(held).copy().items():
                    if not issubclass(type(value), (*CODE, *_SCALARS, tuple, BaseException)):
                        homes.setdefault(id(value), []).append(Place(module, (name,)))
        return homes

    def _look_inside(self, value: Any) -> None:
        # If it has to be sent and cannot be, the real pickle says what is wrong.
        with contextlib.suppress(Exception):
            self._contents_of(value, False)

    def _contents_of(self, value: Any, is_direct: bool) -> Contents:
        """This also follows the code that the value leads to."""
        contents = Contents()
        try:
            contents.dump(value)
        finally:
            for code in contents.code:
                self._follow(code, is_direct and code is value)
        return contents


def _place_of(code: Any) -> Place:
    if isinstance(code, ModuleType):
        return Place(code.__name__)
    return Place(code.__module__, tuple(code.__qualname__.split(".")))


def module_of(function: FunctionType) -> str | None:
    """The name of the module whose globals the function has, if a worker has such a module."""
    names = function.__globals__
    name: str = names.get("__name__", "")
    is_its_own = getattr(sys.modules.get(name), "__dict__", None) is names
    return name if is_its_own and (name == "__main__" or names.get("__spec__")) else None


def _is_programs(code: Any) -> bool:
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__
    return origin_of(name) is Origin.PROGRAM


def _has_no_state(value: Any) -> bool:
    bases = type(value).__mro__[:-1]
    is_plain = all("__new__" not in vars(it) and "__slots__" not in vars(it) for it in bases)
    return is_plain and not getattr(value, "__dict__", None)


def _blank(cls: type) -> object:
    return object.__new__(cls)
