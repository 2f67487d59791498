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
    from shmloader._stats.counters import Counters, Mark
    from shmloader._stats.summary import summarize

# Where wrappers keep the loader that has the workers: Accelerate, fastai, WebDataset, Fabric.
_WRAPPED = ("base_dataloader", "fake_l", "pipeline", "_dataloader")


def stats(loader: Any, since: Stats | None = None) -> Stats:
    """What a loader's transport has done so far. Also takes a framework's wrapper of a loader.

    With `since`, an earlier result for the same loader, it covers only the time after that one.
    """
    given, loader = loader, find_loader(loader)
    if loader is None:
        raise TypeError(f"stats() takes a DataLoader, but got a {type(given).__qualname__}")
    if since is not None and not isinstance(since, Stats):
        raise TypeError(
            f"since takes an earlier result of stats(), but got a {type(since).__qualname__}"
        )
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
    own = Counters.of(loader)
    # A loader that a framework copied was never iterated itself, but shares the copy's context.
    counters = context._counters if is_ring and not own.has_run else own
    reading = counters.read(_mark_of(since, own) if since else None)
    if on_ring or not loader.num_workers:
        result = summarize(counters, on_ring, reading)
    else:
        why = "is on stock" + ", as SHMLOADER_TRANSPORT says" * ring_is_off()
        result = Stats(transport="stock", verdict=f"The ring is not in use: this loader {why}.")
    vars(result)["_taken"] = own.id, reading.mark
    return result


def _mark_of(since: Stats, own: "Counters") -> "Mark":
    if since._taken is None:
        raise ValueError(
            "since takes a result of stats() as it was returned, but this Stats was made or "
            "changed by other code, or stored by an earlier release."
        )
    loader, mark = since._taken
    if loader != own.id:
        raise ValueError(
            "since is the Stats of another loader. A loader that was rebuilt, copied or loaded "
            "from a checkpoint counts from zero, so leave since out in the first call for it."
        )
    return mark  # type: ignore[no-any-return]


def find_loader(candidate: Any) -> Any:
    """The loader that starts the workers: `candidate`, something that it wraps, or None."""
    for name in _WRAPPED:
        held = getattr(candidate, "__dict__", {}).get(name, [])
        for inner in held if isinstance(held, list) else [held]:
            if (loader := find_loader(inner)) is not None:
                return loader
    is_loader = hasattr(candidate, "num_workers") and hasattr(candidate, "multiprocessing_context")
    return candidate if is_loader else None
