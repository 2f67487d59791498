"""Seeds the samples that one of torch's own fetchers loads: with no workers, or on stock."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from shmloader._seeding.apart import restore_states
from shmloader._seeding.keys import Keys, Seeder

# Whether this thread of the trainer is loading a seeded batch.
is_loading = contextvars.ContextVar("is_loading", default=False)


class KeyedTask(NamedTuple):
    indices: Any
    keys: Keys


class SeededFetcher:
    def __init__(self, fetcher: Any) -> None:
        from shmloader._compat.worker_loop import loads_many_at_once  # It needs private names.

        self._fetcher, self.dataset, collate = fetcher, fetcher.dataset, fetcher.collate_fn
        self._seeder = Seeder(self.dataset, collate)
        self._view = _Dataset(self._seeder, self.dataset, loads_many_at_once(self.dataset))
        fetcher.dataset = self._view
        fetcher.collate_fn = functools.partial(_collate, self._seeder, collate)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_fetcher"), name)

    def fetch(self, task: KeyedTask) -> Any:
        while True:
            self._seeder.keys, self._view.place = task.keys, 0
            batch = self._fetcher.fetch(task.indices)
            if not self._seeder.must_repeat_task():
                return batch


class TrainersFetcher(SeededFetcher):
    """For num_workers=0."""

    def fetch(self, task: KeyedTask) -> Any:
        earlier: dict[int, tuple[Any, Any]] = {}
        self._seeder.earlier, threads = earlier, torch.get_num_threads()
        token = is_loading.set(True)
        try:
            if threads > 1:
                torch.set_num_threads(1)  # As in a worker. More threads would round sums otherwise.
            return super().fetch(task)
        finally:
            if threads > 1:
                torch.set_num_threads(threads)
            restore_states(list(earlier.values())[::-1])
            is_loading.reset(token)


class _Dataset:
    def __init__(self, seeder: Seeder, dataset: Any, many_at_once: bool) -> None:
        self._seeder, self._dataset, self.place = seeder, dataset, 0
        self.__getitems__ = functools.partial(seeder.load_many, dataset) if many_at_once else None

    def __getitem__(self, index: Any) -> Any:
        self.place += 1
        return self._seeder.load(self._dataset, index, self.place - 1)


def _collate(seeder: Seeder, collate: Any, samples: Any) -> Any:
    seeder.before_collate()
    return collate(samples)


def start_stock_worker(own: Callable[[int], object] | None, worker: int) -> None:
    """Stands in for worker_init_fn."""
    from shmloader._compat.worker_loop import wrap_fetchers

    info: Any = get_worker_info()
    wrap_fetchers(info.dataset, SeededFetcher)
    if own:
        own(worker)
