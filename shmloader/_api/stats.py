"""stats(): is the ring on, and what is the bottleneck?"""

from typing import Any

from shmloader._api import fallback
from shmloader._api.context import RingContext
from shmloader._api.patches import context_for
from shmloader._compat.driven import driver_of
from shmloader._stats import Stats
from shmloader._switches import ring_is_off

if fallback.IS_IMPORTED:
    from shmloader._compat.iterator import kept_iterator
    from shmloader._loader.driver import Driver
    from shmloader._stats.counters import Counters
    from shmloader._stats.summary import summarize

# Where wrappers keep the loader that has the workers: Accelerate, fastai, WebDataset, Fabric.
_WRAPPED = ("base_dataloader", "fake_l", "pipeline", "_dataloader")


def stats(loader: Any) -> Stats:
    """What a loader's transport has done so far. Also takes a framework's wrapper of a loader."""
    given, loader = loader, find_loader(loader)
    if loader is None:
        raise TypeError(f"stats() takes a DataLoader, but got a {type(given).__qualname__}")
    if why := fallback.obstacle():
        return Stats(transport="stock", verdict=f"The ring cannot work here: {why.rstrip('.')}.")
    context = context_for(loader, loader.multiprocessing_context)
    if not loader.num_workers:
        context = context or getattr(loader, "_shmloader_keep_ring", None)
    is_ring = isinstance(context, RingContext) and not context._is_stock
    if (running := kept_iterator(loader)) is not None:
        on_ring = isinstance(driver_of(running), Driver)
    else:
        on_ring = is_ring and loader.num_workers > 0 and not ring_is_off()
    # A loader that a framework copied was never iterated itself, but shares the copy's context.
    counters = Counters.find(loader) or (context._counters if is_ring else None)
    if counters and (on_ring or not loader.num_workers):
        return summarize(counters, has_workers=on_ring)
    why = "is on stock" if loader.num_workers else "has no workers"
    why += ", as SHMLOADER_TRANSPORT says" if loader.num_workers and ring_is_off() else ""
    return Stats(transport="stock", verdict=f"The ring is not in use: this loader {why}.")


def find_loader(candidate: Any) -> Any:
    """The loader that starts the workers: `candidate`, something that it wraps, or None."""
    for name in _WRAPPED:
        held = getattr(candidate, "__dict__", {}).get(name, [])
        for inner in held if isinstance(held, list) else [held]:
            if (loader := find_loader(inner)) is not None:
                return loader
    is_loader = hasattr(candidate, "num_workers") and hasattr(candidate, "multiprocessing_context")
    return candidate if is_loader else None
