"""Every change that shmloader makes to another library in the trainer. Only `install` makes them.

- `DataLoader.multiprocessing_context` gives a RingContext in place of a standard one.
- `DataLoader.__iter__` times a loader that has no workers, seeds it, and moves its batches.
- The iterator's `__init__` lends a context to an object that only looks like a DataLoader.

If other code has since wrapped one of these, `undo` leaves it in place, where it does nothing.
"""

import functools
import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import context as contexts
from typing import Any

import torch.multiprocessing
from torch.utils.data import DataLoader, get_worker_info

from shmloader._api import fallback
from shmloader._api.context import RingContext
from shmloader._api.ring_loader import IGNORES_INSTALL, iterate
from shmloader._options import Options
from shmloader._seeding.fetcher import is_loading

if fallback.IS_IMPORTED:
    from shmloader._compat.iterator import WorkersIterator

_CONTEXT = "multiprocessing_context"
# Only these exact types are replaced. A subclass, such as MONAI's, may run its workers as threads.
_STANDARD = [vars(contexts).get(f"{name}Context") for name in ("Fork", "Spawn", "ForkServer")]
# The ways to ask for the default start method. fastai gives a module.
_DEFAULTS = (None, multiprocessing, torch.multiprocessing)
_CACHED = "_shmloader_installed"

_installed: Options | None = None
# By class and name: what we put there, and what was there before.
_patches: dict[tuple[type, str], tuple[object, object]] = {}


def apply(options: Options) -> None:
    global _installed
    _installed = options
    _patch(DataLoader, _CONTEXT, _showing_the_ring)
    _patch(DataLoader, "__iter__", _driving)
    if fallback.IS_IMPORTED:
        _patch(WorkersIterator, "__init__", _lending_the_ring)


def undo() -> None:
    global _installed
    _installed = None
    for (cls, name), (ours, original) in _patches.copy().items():
        if vars(cls).get(name) is ours:
            setattr(cls, name, original)
            del _patches[cls, name]


def _patch(cls: type, name: str, wrap: Callable[[Any], object]) -> None:
    if (cls, name) not in _patches:
        original = vars(cls)[name]
        _patches[cls, name] = (ours := wrap(original)), original
        setattr(cls, name, ours)


def _options_for(loader: Any) -> Options | None:
    if _installed is None or getattr(loader, IGNORES_INSTALL, False):
        return None
    # A loader that a dataset runs is a part of loading, and a forked worker cannot use CUDA.
    is_nested = get_worker_info() is not None or is_loading.get()
    return replace(_installed, device=None, seed=None) if is_nested else _installed


def context_for(loader: Any, own: Any) -> Any:
    """The context that `loader` is to use now, if `own` is the one that was set on it."""
    if not getattr(loader, "num_workers", 0) or not (options := _options_for(loader)):
        return own
    if type(own) in _STANDARD:
        options = replace(options, start_method=own.get_start_method())
    elif own not in _DEFAULTS and type(own) is not contexts.DefaultContext:
        return own
    # Give the same context each time, so that a framework's copy of the loader shares its counters.
    state = vars(loader)
    if _CACHED not in state or state[_CACHED]._options != options:
        state[_CACHED] = RingContext(**vars(options))
    return state[_CACHED]


def _showing_the_ring(usual: Any) -> Any:
    return usual.getter(lambda loader: context_for(loader, usual.fget(loader)))


def _driving(usual: Any) -> Any:
    @functools.wraps(usual)
    def __iter__(loader: Any) -> Any:
        if not (options := _options_for(loader)):
            return usual(loader)
        if isinstance(context := loader.multiprocessing_context, RingContext):
            options = context._options
        return iterate(loader, functools.partial(usual, loader), options, is_timed=True)

    return __iter__


def _lending_the_ring(usual: Any) -> Any:
    @functools.wraps(usual)
    def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        own = loader.multiprocessing_context
        if (context := context_for(loader, own)) is own:
            usual(iterator, loader, *args, **kwargs)
            return
        cls = next((cls for cls in type(loader).__mro__ if _CONTEXT in vars(cls)), object)
        if isinstance(vars(cls).get(_CONTEXT), property):
            _patch(cls, _CONTEXT, _showing_the_ring)  # It may have no setter. fastai's has none.
            usual(iterator, loader, *args, **kwargs)
            return
        loader.multiprocessing_context = context
        try:
            usual(iterator, loader, *args, **kwargs)
        finally:
            loader.multiprocessing_context = own

    return __init__
