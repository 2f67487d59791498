"""Finds a private name of torch, and tells torch's own functions from replacements."""

import functools
import importlib
from types import FunctionType, ModuleType
from typing import Any

import torch

from shmloader._errors import ShmLoaderError

# A fast path that relies on what a function of torch does is on only for these versions.
IS_TESTED_TORCH = (2, 4) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 16)


def unsupported(name: str) -> ShmLoaderError:
    return ShmLoaderError(
        f"this shmloader does not work with torch {torch.__version__}, which lacks {name}. "
        "A later shmloader may."
    )


def need(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise unsupported(f"{module}.{path}") from error


def is_original(function: object, module: ModuleType, name: str) -> bool:
    """Whether `module` defined `function` as `name`. False for any wrapper or proxy of it."""
    is_plain = type(function) is FunctionType
    return is_plain and function.__globals__ is vars(module) and function.__name__ == name  # type: ignore[attr-defined]
