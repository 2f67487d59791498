"""install() and uninstall(): the ring for loaders that other code constructs."""

import functools
import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import context as contexts
from typing import Any

import torch.multiprocessing
from torch.utils.data import DataLoader, get_worker_info

from shmloader._api import fallback, loader_hooks
from shmloader._api.context import RingContext
from shmloader._api.loader_hooks import CONTEXT
from shmloader._options import Options

if fallback.IS_IMPORTED:
    from shmloader._compat.iterator import before_workers_start

# Only these exact types are replaced. A subclass, such as MONAI's, may run its workers as threads.
_STANDARD = [vars(contexts).get(f"{name}Context") for name in ("Fork", "Spawn", "ForkServer")]
# The ways to ask for the default start method. fastai gives a module.
_DEFAULTS = (None, multiprocessing, torch.multiprocessing)
_CACHED = "_shmloader_installed"

_undo: list[Callable[[], None]] = []


def install(
    start_method: str | None = None,
    *,
    ring_bytes: int | str | None = None,
    stall_warning: float | None = Options.stall_warning,
    max_restarts: int = 0,
    max_bad_samples: int = 0,
    sample_timeout: float | None = None,
    device: torch.device | str | int | None = None,
) -> None:
    """From now on, every DataLoader in this process starts its workers on the ring.

    Takes the arguments of `RingContext`. A loader keeps a start method or a `RingContext` that it
    was given. A second call replaces the settings.
    """
    options = RingContext(
        start_method,
        ring_bytes=ring_bytes,
        stall_warning=stall_warning,
        max_restarts=max_restarts,
        max_bad_samples=max_bad_samples,
        sample_timeout=sample_timeout,
        device=device,
    )._options
    fallback.must_use_stock(options)  # For its warning or its error, which should come now.
    loader_hooks.installed = functools.partial(_ring_for, options)
    loader_hooks.installed_device = options.device
    loader_hooks.hook_context(DataLoader)
    if fallback.IS_IMPORTED and not _undo:
        _undo.append(before_workers_start(_lend_context))


def uninstall() -> None:
    """Undo `install()`. Workers that are already running stay on the ring."""
    loader_hooks.installed = loader_hooks.installed_device = None
    loader_hooks.unhook_contexts()
    while _undo:
        _undo.pop()()


def _ring_for(options: Options, loader: Any, own: Any) -> Any:
    if get_worker_info() is not None:
        options = replace(options, device=None)  # A forked worker cannot use CUDA.
    if type(own) in _STANDARD:
        options = replace(options, start_method=own.get_start_method())
    elif own not in _DEFAULTS and type(own) is not contexts.DefaultContext:
        return own
    # Give the same context each time, so that a framework's copy of the loader shares its counters.
    state = vars(loader)
    if _CACHED not in state or state[_CACHED]._options != options:
        state[_CACHED] = RingContext(**vars(options))
    return state[_CACHED]


def _lend_context(loader: Any) -> Callable[[], None]:
    """For an object that only looks like a DataLoader, as fastai gives to torch's iterator."""
    own = loader.multiprocessing_context
    context = loader_hooks.context_for(loader, own)
    if context is own:
        return lambda: None
    cls = next((cls for cls in type(loader).__mro__ if CONTEXT in vars(cls)), object)
    if isinstance(vars(cls).get(CONTEXT), property):
        loader_hooks.hook_context(cls)  # The property may have no setter. fastai's has none.
        return lambda: None
    loader.multiprocessing_context = context
    return lambda: setattr(loader, CONTEXT, own)
