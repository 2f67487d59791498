"""Times a loader that has no workers. Its batches stay torch's own."""

import functools
from time import perf_counter
from typing import Any

from shmloader import _core
from shmloader._compat import worker_loop
from shmloader._compat.driven import IteratorRef
from shmloader._compat.iterator import LoaderArguments, fetcher_of
from shmloader._loader.off_ring import OffRingDriver
from shmloader._options import Options
from shmloader._slowest import new_meter
from shmloader._stats.counters import Counters
from shmloader._stats.stopwatch import Stopwatch

_COLLECT_SECONDS = 0.2


class InProcessDriver(OffRingDriver):
    """For an iterator of which `fetcher_of` knows. `contexts` are the counters of its context."""

    def __init__(
        self, iterator: Any, loader: Any, contexts: Counters | None, options: Options
    ) -> None:
        fetcher = _TimedFetcher(fetcher_of(iterator))
        self._stopwatch = fetcher.watch
        for each in Counters.all_for(loader, contexts):
            each.watch(self._stopwatch)
        with self._stopwatch.starting_an_epoch():
            IteratorRef(iterator).wrap_fetcher(lambda _: fetcher)
        super().__init__(iterator, loader, options)

    def _next_on_host(self) -> Any:
        self._stopwatch.enter_next()
        try:
            batch = self._plain.next_batch()
        except StopIteration:
            self._stopwatch.end_epoch()
            raise
        self._stopwatch.leave_next()
        return batch

    def next_indices(self) -> Any:
        began = perf_counter()
        try:
            return super().next_indices()
        finally:
            self._stopwatch.note_sampler(began)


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
        self.watch = Stopwatch(LoaderArguments(0, is_stream=is_stream), self)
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
