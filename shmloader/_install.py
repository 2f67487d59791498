"""install() and uninstall(): the ring for loaders that other code constructs."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing import context as contexts
from typing import Any

import torch.multiprocessing
from torch.utils.data import DataLoader

from shmloader import _torch_private
from shmloader._transport.context import RingContext

# Exact types. A subclass, such as MONAI's, may run its workers as threads.
_STANDARD = (contexts.ForkContext, contexts.SpawnContext, contexts.ForkServerContext)
# The ways to ask for the default start method. fastai gives a module.
_DEFAULTS = (None, multiprocessing, torch.multiprocessing)
_CONTEXT = "multiprocessing_context"
_KEEP_STOCK = "_shmloader_keep_stock"
_CACHED = "_shmloader_context"

_options: dict[str, Any] | None = None
_hooked: set[type] = set()
_undo: list[Callable[[], None]] = []


def install(
    start_method: str | None = None,
    *,
    ring_bytes: int | str | None = None,
    stall_warning: float | None = 120.0,
) -> None:
    """From now on, every DataLoader in this process starts its workers on the ring.

    Takes the arguments of `RingContext`. A start method that a loader names for itself is kept,
    and so is a `RingContext` of its own. A second call replaces the settings.
    """
    global _options
    RingContext(start_method, ring_bytes=ring_bytes, stall_warning=stall_warning)
    _options = {
        "start_method": start_method,
        "ring_bytes": ring_bytes,
        "stall_warning": stall_warning,
    }
    if not _undo:
        _hook_property(DataLoader)
        _undo.append(_torch_private.before_workers_start(_lend_context))


def uninstall() -> None:
    """Undo `install()`. Workers that are already running stay on the ring."""
    global _options
    _options = None
    _hooked.clear()
    while _undo:
        _undo.pop()()


def keep_stock(loader: Any) -> None:
    """Exempt a loader whose transport was chosen by name."""
    vars(loader)[_KEEP_STOCK] = True


def context_for(loader: Any, given: Any) -> Any:
    """The context that `loader` gets now, if its own is `given`."""
    if _options is None or not getattr(loader, "num_workers", 0) or _KEEP_STOCK in vars(loader):
        return given
    options = dict(_options)
    if type(given) in _STANDARD:
        options["start_method"] = given.get_start_method()
    elif given not in _DEFAULTS and type(given) is not contexts.DefaultContext:
        return given
    # The same one each time, so that a framework's copy of the loader shares its counters.
    if vars(loader).get(_CACHED, (None,))[0] != options:
        vars(loader)[_CACHED] = options, RingContext(**options)
    return vars(loader)[_CACHED][1]


def _hook_property(owner: type) -> None:
    if owner in _hooked:
        return
    original = vars(owner)[_CONTEXT]
    hooked = original.getter(lambda loader: context_for(loader, original.fget(loader)))
    setattr(owner, _CONTEXT, hooked)
    _hooked.add(owner)
    _undo.append(lambda: setattr(owner, _CONTEXT, original))


def _lend_context(loader: Any) -> Callable[[], None]:
    """For an object that only looks like a DataLoader, as fastai hands to torch's iterator."""
    given = loader.multiprocessing_context
    context = context_for(loader, given)
    if context is given:
        return lambda: None
    owner = next((cls for cls in type(loader).__mro__ if _CONTEXT in vars(cls)), object)
    if isinstance(vars(owner).get(_CONTEXT), property):
        _hook_property(owner)  # It may have no setter, and fastai's has none.
        return lambda: None
    loader.multiprocessing_context = context
    return lambda: setattr(loader, _CONTEXT, given)
