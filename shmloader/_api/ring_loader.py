"""RingLoader, and what it shares with the loaders that `install` reaches."""

import functools
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, get_worker_info

from shmloader._api import fallback
from shmloader._api.context import RingContext
from shmloader._compat import mp
from shmloader._compat.driven import driver_of
from shmloader._errors import warn
from shmloader._loader.off_ring import OffRingDriver
from shmloader._options import Options

if fallback.IS_IMPORTED:
    from shmloader._compat.iterator import fetcher_of
    from shmloader._loader.in_process import InProcessDriver

T = TypeVar("T", covariant=True)

# An attribute that keeps `install` from changing a loader. Stored loaders have it too.
IGNORES_INSTALL = "_shmloader_keep_stock"


class RingLoader(DataLoader[T]):
    """The DataLoader that `make_loader` returns. It takes DataLoader's own arguments.

    It stays on the ring when `num_workers` is changed later. torch refuses a context with no
    workers, and frameworks pass a loader's context to the copy that they build. So it shows its
    context only while it has workers.
    """

    __module__ = "shmloader"
    _shmloader_keep_stock = True
    _shmloader_keep_ring: RingContext  # Stored loaders have it under this name.

    # Lightning rebuilds a loader by this signature.
    @functools.wraps(DataLoader.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = self.multiprocessing_context
        self._keep(given if isinstance(given, RingContext) else RingContext(start_method_of(given)))

    def _keep(self, context: RingContext) -> None:
        # Not through vars(): Lightning records assignments, and repeats them on its copy.
        self._shmloader_keep_ring = context
        self.multiprocessing_context = context

    def _keep_stock_with(self, options: Options, given: BaseContext | None) -> None:
        context = RingContext(start_method_of(given), device=options.device, seed=options.seed)
        context._is_stock = True
        self._keep(context)

    @property
    def multiprocessing_context(self) -> Any:
        context = super().multiprocessing_context
        is_hidden = not self.num_workers and context is vars(self).get("_shmloader_keep_ring")
        return None if is_hidden else context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        state, workers = vars(self), self.num_workers
        try:
            state["num_workers"] = workers or int(context is state.get("_shmloader_keep_ring"))
            vars(DataLoader)["multiprocessing_context"].fset(self, context)
        finally:
            state["num_workers"] = workers

    @property
    def prefetch_factor(self) -> Any:
        """torch leaves it None in a loader made without workers, and then cannot start any."""
        given = vars(self).get("prefetch_factor")
        return 2 if given is None and self.num_workers else given

    @prefetch_factor.setter
    def prefetch_factor(self, value: int | None) -> None:
        vars(self)["prefetch_factor"] = value

    def __iter__(self) -> Any:
        ring = self.multiprocessing_context or self._shmloader_keep_ring
        ring = ring if isinstance(ring, RingContext) else self._shmloader_keep_ring
        counters = None if ring._is_stock else ring._counters
        return iterate(self, super().__iter__, ring._options, not ring._is_stock, counters)


def start_method_of(context: Any) -> str | None:
    """None if the context leaves that to multiprocessing's default."""
    if isinstance(context, RingContext):
        return context._options.start_method
    is_fixed = context is not None and context.get_start_method(allow_none=True)
    return mp.standard_method(context) if is_fixed else None


def iterate(
    loader: Any, usual: Callable[[], Any], options: Options, is_timed: bool, counters: Any = None
) -> Any:
    """`usual()`, with a driver for an iterator that no RingContext has given one."""
    if torch.compiler.is_compiling():  # It would trace all that starts the workers, and warn.
        return torch.compiler.disable(_iterate)(loader, usual, options, is_timed, counters)
    return _iterate(loader, usual, options, is_timed, counters)


def _iterate(
    loader: Any, usual: Callable[[], Any], options: Options, is_timed: bool, counters: Any
) -> Any:
    # Not by assignment, which Lightning would record and repeat on its copy.
    state, pins = vars(loader), loader.pin_memory
    try:
        state["pin_memory"] = pins and not options.device
        iterator = usual()
    finally:
        state["pin_memory"] = pins
    if driver_of(iterator):
        return iterator
    is_timed = is_timed and not fallback.is_on_stock() and get_worker_info() is None
    if is_timed and fetcher_of(iterator):
        InProcessDriver(iterator, loader, counters, options)
        return iterator
    if options.seed is not None and loader.num_workers:
        warn("seed has no effect on a loader with a multiprocessing_context of its own kind.")
        options = replace(options, seed=None)
    if options.device or options.seed is not None:
        OffRingDriver(iterator, loader, options)
    return iterator
