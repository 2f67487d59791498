"""num_workers="auto": changes a loader's count as an epoch begins."""

from typing import Any

from shmloader._compat.iterator import allow_any_worker_count
from shmloader._stats.counters import Counters
from shmloader._stats.host import Host
from shmloader._stats.summary import model_of
from shmloader._stats.workers import next_count

# The count that we last gave a loader. If the loader has another, the program has taken over.
_CHOSEN = "_shmloader_chosen_workers"


def adjust_workers(loader: Any, counters: Counters) -> bool:
    """Returns whether `loader.num_workers` has changed."""
    if vars(loader).setdefault(_CHOSEN, loader.num_workers) != loader.num_workers:
        return False
    # Go by the time since the last decision alone, as the job may have changed.
    reading = counters.read(since=counters.judged)
    if not (model := model_of(reading, Host.now())):
        return False
    counters.judged = reading.mark
    if not model.arguments.workers or (count := next_count(model)) == loader.num_workers:
        return False
    loader.num_workers = vars(loader)[_CHOSEN] = count
    allow_any_worker_count(loader)
    return True
