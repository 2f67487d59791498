"""What happens as a loader's epoch begins: num_workers="auto" adjusts, or timing starts.

The imports are late, as they fail where the ring cannot work.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from shmloader._api.fallback import is_on_stock

# The count that we last gave a loader. If the loader has another, the program has taken over.
_CHOSEN = "_shmloader_chosen_workers"


def begin_epoch(usual: Callable[[Any], Any], loader: Any, ring: Any, is_installed: bool) -> Any:
    """Returns `usual(loader)`. `ring` is the context that make_loader gave the loader, or None."""
    if getattr(loader, "num_workers", 0):
        # The choice belongs to the context, so that a framework's copy of the loader has it too.
        context = loader.multiprocessing_context
        if getattr(context, "_chooses_workers", False) and not is_on_stock():
            _adjust_workers(loader, context._counters)
        return usual(loader)
    iterator = usual(loader)
    if (ring or is_installed) and not is_on_stock() and get_worker_info() is None:
        from shmloader._loader.in_process import measure

        measure(iterator, loader, ring and ring._counters)
    return iterator


def _adjust_workers(loader: Any, counters: Any) -> None:
    from shmloader._compat.iterator import allow_any_worker_count, forget_iterator
    from shmloader._stats.summary import model_of
    from shmloader._stats.workers import next_count

    if vars(loader).setdefault(_CHOSEN, loader.num_workers) != loader.num_workers:
        return
    # Go by the time since the last decision alone, as the job may have changed.
    record = counters.history.record()
    if not (model := model_of(counters, replace(record, latest=record.totals - counters.judged))):
        return
    counters.judged = record.totals
    if model.setup.workers and (count := next_count(model)) != loader.num_workers:
        loader.num_workers = vars(loader)[_CHOSEN] = count
        allow_any_worker_count(loader)
        forget_iterator(loader)


def move_batches(iterator: Any, device: str) -> None:
    """For an iterator with no workers, or on stock. One on the ring moves its batches itself."""
    from shmloader._compat.any_iterator import wrap_step
    from shmloader._device.mover import Mover

    mover = Mover(device)
    wrap_step(iterator, mover.next_batch, mover.end_epoch)
