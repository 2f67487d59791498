"""The undocumented names of multiprocessing. This module does not import torch."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import context, forkserver, reduction, spawn, util
from multiprocessing.process import BaseProcess
from typing import Any

from shmloader._os import processes

STANDARD_METHODS = ("fork", "spawn", "forkserver")
Finalize = util.Finalize
dumps = reduction.ForkingPickler.dumps
# Both map a type to its reducer. Libraries add to them whenever they are imported.
REDUCERS: dict[type, Any] = vars(reduction.ForkingPickler)["_extra_reducers"]
COPYREG_REDUCERS: dict[type, Any] = vars(reduction.ForkingPickler)["_copyreg_dispatch_table"]


@dataclass(frozen=True)
class Inherited:
    """A descriptor or a Windows handle for a process that is being started, by any method."""

    fd: int

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            return Inherited, (context.get_spawning_popen().duplicate_for_child(self.fd),)
        return _inherit, (reduction.DupFd(self.fd),)


def _inherit(passed: Any) -> Inherited:
    fd = passed.detach()
    os.set_inheritable(fd, False)
    return Inherited(fd)


def children() -> set[BaseProcess]:
    """The processes that multiprocessing will end and join when this process exits."""
    return multiprocessing.process._children  # type: ignore[attr-defined,no-any-return]


def current_call() -> tuple[object, tuple[Any, ...]]:
    """The `target` and `args` that this process was started with, if multiprocessing started it."""
    process = vars(multiprocessing.current_process())
    return process.get("_target"), process.get("_args", ())


def call_of(process: BaseProcess) -> dict[str, Any]:
    """What `start` makes a process forget."""
    return {name: vars(process)[name] for name in ("_target", "_args", "_kwargs")}


def make_unstarted(process: BaseProcess, call: dict[str, Any]) -> None:
    children().discard(process)
    vars(process).update(call, _popen=None)


_daemon_lock = threading.RLock()
processes.after_fork_in_child(lambda: globals().update(_daemon_lock=threading.RLock()))


@contextlib.contextmanager
def children_allowed() -> Iterator[None]:
    """A daemon may start a process meanwhile. That process has to see to its own end."""
    settings = vars(multiprocessing.current_process())["_config"]
    if "daemon" not in settings:
        yield
        return
    with _daemon_lock:
        is_daemon = settings["daemon"]
        try:
            settings["daemon"] = False
            yield
        finally:
            settings["daemon"] = is_daemon


def standard_method(of: context.BaseContext) -> str:
    """The start method that stands in for a context's own, which may be a library's."""
    if (method := of.get_start_method()) in STANDARD_METHODS:
        return method
    forks = issubclass(getattr(of, "Process", object), getattr(context, "ForkProcess", ()))
    return "fork" if forks else "spawn"


def script_is_imported() -> bool:
    """Whether a spawned process imports this one's `__main__`. A notebook's it cannot."""
    script = sys.modules["__main__"]
    if name := getattr(getattr(script, "__spec__", None), "name", None):
        return bool(name.rpartition(".")[2] != "__main__")
    stem = os.path.splitext(os.path.basename(getattr(script, "__file__", None) or ""))[0]
    return stem not in ("", "ipython")


def is_starting_a_process() -> bool:
    return context.get_spawning_popen() is not None


def is_starting_through_forkserver() -> bool:
    return getattr(context.get_spawning_popen(), "method", None) == "forkserver"


def forkserver_pid() -> int | None:
    return forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined,no-any-return]


def forkserver_preloads() -> bool:
    """Whether the server imports any of the program's modules, once for all its processes."""
    server = vars(forkserver._forkserver)
    modules = set(server["_preload_modules"])
    if modules != {"__main__"}:
        return bool(modules)
    # That is the default. It has an effect only in the Pythons that pass the script to the server.
    passes_it_on = (3, 13, 8) <= sys.version_info < (3, 14) or sys.version_info >= (3, 14, 1)
    return passes_it_on and "init_main_from_path" in spawn.get_preparation_data("")


def start_forkserver(also_preload: str) -> str | None:
    """Start the server unless it is running, and return the address of its socket."""
    server = vars(forkserver._forkserver)
    modules = server["_preload_modules"]
    try:
        server["_preload_modules"] = modules and [*modules, also_preload]
        forkserver.ensure_running()
    finally:
        server["_preload_modules"] = modules
    address: str | None = server["_forkserver_address"]
    return address
