"""Times a loader that has no workers. Its batches stay torch's own."""

import functools
from time import perf_counter
from typing import Any

from shmloader import _core
from shmloader._compat import worker_loop
from shmloader._compat.iterator import intercept_in_process
from shmloader._slowest import new_meter
from shmloader._stats.counters import Counters
from shmloader._stats.stopwatch import Setup, Stopwatch

_COLLECT_SECONDS = 0.2


def measure(iterator: Any, loader: Any, contexts: Counters | None) -> None:
    def wrap(fetcher: Any, next_batch: Any, next_indices: Any) -> tuple[Any, Any, Any]:
        timed = _TimedFetcher(fetcher)
        for each in Counters.all_for(loader, contexts):
            each.watch(timed.watch)
        timed.watch.start_epoch(lambda: None)
        step = functools.partial(timed.watch.next_batch, next_batch)
        return timed, step, functools.partial(timed.watch.next_indices, None, next_indices)

    intercept_in_process(iterator, wrap)


class _TimedFetcher:
    _OWN = ("_fetcher", "_meter", "_torchs_fetch", "_one_by_one", "_next_collect", "watch")

    def __init__(self, fetcher: Any) -> None:
        cls = type(fetcher)
        self._fetcher, self._meter = fetcher, new_meter(None)
        is_stream = worker_loop.reads_a_stream(cls)
        self._torchs_fetch = None if is_stream else worker_loop.fetch_that_only_returns(cls)
        self._one_by_one = fetcher.auto_collation and not (
            is_stream or worker_loop.loads_many_at_once(fetcher.dataset)
        )
        if is_stream:
            fetcher.collate_fn = functools.partial(_end_samples, self._meter, fetcher.collate_fn)
        self._next_collect = 0.0
        self.watch = Stopwatch(Setup(0, is_stream=is_stream), self)
        self.watch.add(self._meter, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_fetcher"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name in self._OWN else self._fetcher, name, value)

    def fetch(self, indices: Any) -> Any:
        fetcher, meter, began = self._fetcher, self._meter, perf_counter()
        if type(fetcher).fetch is self._torchs_fetch:
            batch = fetcher.collate_fn(self._load(fetcher.dataset, indices))
        else:
            meter.begin()
            batch = fetcher.fetch(indices)
        meter.finish()
        self.watch.note_wait(began, perf_counter())
        if began >= self._next_collect:
            self._next_collect = began + _COLLECT_SECONDS
            self.watch.collect()
        return batch

    def _load(self, dataset: Any, indices: Any) -> Any:
        meter = self._meter
        if self._one_by_one:
            return [dataset[index] for index in meter.track(indices)]
        meter.begin()
        samples = (
            dataset.__getitems__(indices) if self._fetcher.auto_collation else dataset[indices]
        )
        meter.lap(indices)
        meter.end()
        return samples


def _end_samples(meter: _core.Meter, collate: Any, samples: Any) -> Any:
    meter.end()
    return collate(samples)
