"""Whether the ring can work here. Where it cannot, loaders are stock's, after one warning."""

import functools
import importlib
import os

from shmloader import _native
from shmloader._errors import ShmLoaderError, warn
from shmloader._options import Options
from shmloader._switches import ring_is_off

# Stock cannot do what these ask for, so a job with one of them could end otherwise.
_NEED_THE_RING = ("max_restarts", "max_bad_samples", "sample_timeout")
# In the environment, so that workers and ranks that import the script do not warn again.
_WARNED, _WARNED_OF_SWITCH = "_SHMLOADER_WARNED", "_SHMLOADER_WARNED_OF_SWITCH"


def _import_the_ring() -> str:
    if not _native.IS_LOADED:
        return _native.problem()
    try:
        for name in ("_loader.workers", "_loader.in_process"):
            importlib.import_module(f"shmloader.{name}")
    except Exception as error:
        return _describe(error)
    return ""


def _describe(error: Exception) -> str:
    if isinstance(error, ShmLoaderError):
        return str(error)
    version = importlib.import_module("torch").__version__
    return f"this shmloader does not work with torch {version}: {type(error).__name__}: {error}"


_import_failure = _import_the_ring()
IS_IMPORTED = not _import_failure


@functools.cache
def obstacle() -> str:
    """Why the ring cannot work in this process, or ""."""
    if found := _import_failure or _native.problem():
        return found
    from shmloader import _core
    from shmloader._compat.rehearsal import check_torch

    try:
        check_torch()
        _core.bind_torch()  # Forked workers then need not each do it.
    except Exception as error:
        return _describe(error)
    return ""


def is_on_stock() -> bool:
    return ring_is_off() or bool(obstacle())


def must_use_stock(options: Options) -> bool:
    """As `is_on_stock`, for a loader that wants the ring. This warns or raises if it cannot."""
    needed = [name for name in _NEED_THE_RING if getattr(options, name)]
    if ring_is_off():
        if needed:
            _warn_once(
                _WARNED_OF_SWITCH, f"SHMLOADER_TRANSPORT=stock turns off {' and '.join(needed)}."
            )
        return True
    if not (why := obstacle().rstrip(".")):
        return False
    if _native.IS_FOR_DEVELOPMENT:
        raise ShmLoaderError(f"{why}. Mend that, or set SHMLOADER_TRANSPORT=stock.")
    if needed:
        raise ShmLoaderError(
            f"{needed[0]} needs the ring, which cannot work here: {why}. To run without "
            f"{needed[0]}, leave it out, or set SHMLOADER_TRANSPORT=stock."
        )
    _warn_once(
        _WARNED,
        f"using the stock DataLoader, as the ring cannot work here: {why}. "
        "SHMLOADER_TRANSPORT=stock silences this warning.",
    )
    return True


def _warn_once(variable: str, message: str) -> None:
    if variable not in os.environ:
        os.environ[variable] = "1"
        warn(message)
