"""The user's own dataset or DataLoader, which `bench` and `doctor` are given as module:callable."""

import copy
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Sized
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

import shmloader
from shmloader._api.ring_loader import IGNORES_INSTALL
from shmloader._api.stats import find_loader
from shmloader._compat.iterator import forget_iterator

# For one batch. Stock hangs on some data, and on some hosts.
_TIMEOUT_SECONDS = 120


class BadTarget(Exception):
    """The message is for the user, and needs no traceback."""


def resolve(target: str) -> Any:
    """Import `module:callable` or `file.py:callable`, and call it."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise BadTarget(f"expected module:callable, such as mydata:make_dataset, not {target!r}")
    folder = os.getcwd()
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
    if module.startswith("."):
        raise BadTarget(f"cannot import {module}: give the module's full name, or its file")
    sys.path.insert(0, folder)
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise BadTarget(f"cannot import {module}: {error}") from error
    try:
        source = functools.reduce(getattr, name.split("."), imported)
    except AttributeError as error:
        raise BadTarget(str(error)) from error
    if callable(source) and not _is_dataset(source):
        if _needs_arguments(source):
            raise BadTarget(f"{target} must take no arguments: wrap it in a function")
        source = source()
    if isinstance(loader := find_loader(source), DataLoader):
        return loader
    if loader is not None or not _is_dataset(source):
        raise BadTarget(f"{target} gave a {type(source).__name__}, not a dataset or a DataLoader")
    if not isinstance(source, IterableDataset) and not len(source):
        raise BadTarget(f"the dataset that {target} gave is empty")
    return source


def _is_dataset(source: object) -> bool:
    indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    return isinstance(source, IterableDataset) or (indexed and not isinstance(source, (str, bytes)))


def _needs_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:
        pass  # A built-in that has no signature.
    return False


def with_a_seed(source: Any, batch_size: int, workers: int) -> DataLoader[Any] | None:
    """None if a seed cannot be added, or would change nothing about who loads what."""
    loader: Any = variant(source, batch_size, "ring", workers)
    context = loader.multiprocessing_context
    if workers < 2 or isinstance(loader.dataset, IterableDataset):
        return None
    if context._options.seed is not None or isinstance(loader, shmloader.SeededLoader):
        return None
    loader.multiprocessing_context = shmloader.RingContext(**vars(context._options) | {"seed": 0})
    return loader  # type: ignore[no-any-return]


def variant(
    source: Any, batch_size: int, transport: Literal["ring", "stock"], workers: int
) -> DataLoader[Any]:
    if not isinstance(source, DataLoader):
        return shmloader.make_loader(
            source,
            batch_size,
            num_workers=workers,
            persistent_workers=workers > 0,
            timeout=_TIMEOUT_SECONDS if workers else 0,
            transport=transport,
        )
    # A copy keeps the class and every setting, even of a subclass whose arguments we do not know.
    loader = copy.copy(source)
    given = source.multiprocessing_context
    method = given.get_start_method() if given else None
    vars(loader)[IGNORES_INSTALL] = True
    forget_iterator(loader)
    loader.num_workers = workers
    if not workers:
        loader.timeout, loader.multiprocessing_context = 0, None
        return loader
    loader.timeout = loader.timeout or _TIMEOUT_SECONDS
    loader.prefetch_factor = loader.prefetch_factor or 2
    if transport == "stock" and isinstance(loader, shmloader.SeededLoader):
        loader._keep_stock_with(loader._shmloader_keep_ring._options, given)
    elif transport == "stock":
        loader.multiprocessing_context = method
    elif isinstance(given, shmloader.RingContext):
        # It may have come from install(). A new one keeps the number of workers fixed.
        loader.multiprocessing_context = shmloader.RingContext(**vars(given._options))
    else:
        loader.multiprocessing_context = shmloader.RingContext(method)
    return loader
