"""Whose code a module is, which decides how much of its state a worker is sent."""

import enum
import functools
import os
import site
import sys


class Origin(enum.Enum):
    # Python, torch, NumPy and shmloader. A worker's own streams and generators must stay its own.
    RUNTIME = enum.auto()
    INSTALLED = enum.auto()
    PROGRAM = enum.auto()


_RUNTIME = {*sys.stdlib_module_names, "torch", "numpy", "shmloader"}


def origin_of(module: object) -> Origin:
    """`module` is a module's name."""
    file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__")
    return _origin(str(module), file if isinstance(file, str) else "")


@functools.cache
def _origin(module: str, file: str) -> Origin:
    if module == "__main__":
        return Origin.PROGRAM
    if module.partition(".")[0] in _RUNTIME:
        return Origin.RUNTIME
    folders = (*site.getsitepackages(), site.getusersitepackages())
    is_installed = file.startswith(tuple(folder + os.sep for folder in folders))
    return Origin.INSTALLED if is_installed else Origin.PROGRAM
