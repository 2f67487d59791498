"""Whether the compiled module, `_core`, can be used. This module imports whatever the answer."""

import functools
import importlib
import importlib.util
import sys
from typing import Any


def _if_installed(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


# CMake writes this. It is missing if CMake itself failed.
_build = _if_installed("shmloader._build")
IS_FOR_DEVELOPMENT: bool = bool(_build and _build.IS_FOR_DEVELOPMENT)


def _load() -> tuple[Any, str]:
    if getattr(sys.flags, "gil", None) == 0:
        return None, "shmloader needs the GIL, which PYTHON_GIL=0 or -X gil=0 has turned off"
    try:
        if module := _if_installed("shmloader._core"):
            return module, ""
    except Exception as error:
        return None, f"shmloader's compiled module cannot be loaded: {error}"
    why = getattr(_build, "FAILURE", "") or "its build failed or does not know this system"
    return None, (
        f"shmloader was installed without its compiled module, as {why}. "
        "To build it again, use pip install -v --force-reinstall --no-deps --no-cache-dir"
    )


core, _failure = _load()
IS_LOADED = core is not None
# Without the module, this still says which of `_os`'s folders can describe the host.
BACK_END: str = (
    core.BACK_END if core else {"linux": "linux", "win32": "windows"}.get(sys.platform, "portable")
)


@functools.cache
def problem() -> str:
    """Why this process cannot use shared memory, or ""."""
    if IS_LOADED and BACK_END == "portable":
        try:
            core.try_os_layer()
        except RuntimeError as error:
            return f"a trial of this system's shared memory failed: {error}"
    return _failure
