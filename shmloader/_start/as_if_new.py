"""Makes a worker that the template has forked begin and end as a new interpreter would."""

import contextlib
import gc
import importlib
import io
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from shmloader._compat import spawning, worker_loop
from shmloader._os import inheritance

# torch, NumPy and their libraries read these only as they load.
_READ_AT_IMPORT = (
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "OPENBLAS_",
    "NPY_",
    "NUMPY_",
    "TORCH_",
    "ATEN_",
)


def run(launch: spawning.Launch, before_torch: list[str], give_up: Callable[[], None]) -> NoReturn:
    """`before_torch` names the packages that the trainer imported before it imported torch.

    `give_up` is called if the script depends on that order. The worker then starts over.
    """
    inherited = set(sys.modules) - {"__main__", "__mp_main__"}
    importlib.invalidate_caches()
    # A new interpreter has random states of its own, which the script's imports may draw from.
    random.seed()
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    if not _imports_as_usual(launch, set(before_torch)):
        give_up()
        os.execv(launch.command[0], launch.command)
    code, shuts_down = spawning.run_process(launch)
    if shuts_down and threading.active_count() > 1:
        # Only a whole shutdown stops daemon threads before it takes their modules away.
        gc.unfreeze()
        sys.exit(code)
    if shuts_down:
        _shut_down(inherited)
    os._exit(code)


class _ImportSpy:
    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> None:
        self.names.add(name)


def _imports_as_usual(launch: spawning.Launch, before_torch: set[str]) -> bool:
    """Import the script. False if it went otherwise than it would have with torch not loaded."""

    def settings() -> dict[str, str]:
        return {name: v for name, v in os.environ.items() if name.startswith(_READ_AT_IMPORT)}

    spy, before = _ImportSpy(), settings()
    sys.meta_path.insert(0, spy)
    try:
        spawning.import_script(launch)
    except Exception as error:
        if spawning.says_the_main_guard_is_missing(error):
            raise
        return False
    finally:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(spy)
    # The script may have caught the ImportError, and gone on without that package.
    return settings() == before and spy.names & before_torch <= sys.modules.keys()


def _shut_down(inherited: set[str]) -> None:
    """Finalise the user's objects, so that their files are flushed, but leave the template's.

    A whole shutdown would write to all of torch, and so give each worker its own copy of that.
    """
    inheritance.flush_streams()
    # A real shutdown does this too. It orders the objects so that a buffer goes before its file.
    gc.collect()
    worker_loop.forget_dataset()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    modules = []
    for name in [name for name in sys.modules if name not in inherited]:
        with contextlib.suppress(KeyError, TypeError):
            modules.append(weakref.ref(sys.modules.pop(name)))
    gc.collect()
    # The script's functions have globals of their own, of which its module holds only a copy.
    spaces = [it for it in gc.get_objects() if type(it) is dict and _is_the_scripts(it)]
    spaces += [getattr(reference(), "__dict__", {}) for reference in reversed(modules)]
    for names in spaces:
        names.update(dict.fromkeys(names.keys() - {"__builtins__"}))
    gc.collect()
    # One of the template's modules may still lead to a file, by a handler or a hook.
    for file in [it for it in gc.get_objects() if io.IOBase.__base__ in type(it).__mro__]:
        with contextlib.suppress(Exception):
            file.flush()
    inheritance.flush_streams()


def _is_the_scripts(names: dict[Any, Any]) -> bool:
    name = names.get("__name__")
    return type(name) is str and name == "__mp_main__" and "__builtins__" in names
