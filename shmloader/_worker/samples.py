"""Loads a task's samples from a map-style dataset, and marks which one the worker is at."""

import contextlib
import itertools
import operator
import sys
from typing import Any

from shmloader import _core
from shmloader._codec.sample_errors import SampleError
from shmloader._compat.worker_loop import loads_many_at_once
from shmloader._dataset.inner import describe_inner
from shmloader._indices import describe_indices, list_of
from shmloader._seeding.keys import Seeder
from shmloader._slowest import new_meter
from shmloader._worker.config import WorkerConfig
from shmloader._worker.spent_samples import SpentSamples


class Relayed(Exception):
    """Raised for a sample that has failed before the worker loop had its task."""

    def __init__(self, error: SampleError) -> None:
        self.error = error


class SampleLoader:
    """Does what torch's fetcher does before it collates."""

    def __init__(self, endpoint: _core.WorkerEndpoint, config: WorkerConfig) -> None:
        self._endpoint, self.worker = endpoint, config.index
        self._is_seeded = config.options.seed is not None
        self._skips = config.options.max_bad_samples > 0
        self.seeder: Seeder | None = None
        # By position, this task's samples that are loaded already, or the errors that they gave.
        self.ready: dict[int, Any] | None = None
        self._batched = self._many_at_once = False
        self.dataset: Any = None
        self.collate: Any = None
        self.meter = new_meter(endpoint)
        self.spent = SpentSamples()

    def begin_epoch(self, dataset: Any, collate: Any, batched: bool, is_stream: bool) -> None:
        """`batched` is False for batch_size=None."""
        self.dataset, self.collate, self._batched = dataset, collate, batched
        self._many_at_once = batched and not is_stream and loads_many_at_once(dataset)
        self.meter = new_meter(self._endpoint)
        self.seeder = Seeder(dataset, collate) if self._is_seeded else None

    @property
    def loads_one_by_one(self) -> bool:
        return self._batched and not self._many_at_once

    def must_load_again(self) -> bool:
        """Whether the task has made a generator that it should have had. Call after the collate."""
        return self.seeder is not None and self.seeder.must_repeat_task()

    def load(self, dataset: Any, indices: Any) -> Any:
        endpoint, meter = self._endpoint, self.meter
        if self.ready is not None:
            return self._complete(dataset, indices)
        if self.loads_one_by_one:
            indices = self.spent.free_along(meter.track(indices))
            if self.seeder:
                return [self._one(dataset, index, place) for place, index in enumerate(indices)]
            return [dataset[index] for index in indices]
        self.spent.free()
        meter.begin()
        if self._batched:
            endpoint.begin_samples(operator.length_hint(indices, 1))
            samples = self._many(dataset, indices)
        else:
            endpoint.begin_sample(0)
            samples = self._one(dataset, indices, 0)
        meter.lap(indices)
        endpoint.end_sample()
        meter.end()
        return samples

    def load_claimed(self, indices: Any, first: int, seat: _core.BoardSeat) -> dict[int, Any]:
        """Load the sample at position `first`, and each further one that `seat` can claim."""
        dataset, meter, begin_sample = self.dataset, self.meter, self._endpoint.begin_sample
        listed, loaded = indices if type(indices) is list else list(indices), {}
        meter.begin()
        for position in self.spent.free_along(itertools.chain([first], iter(seat.claim, None))):
            if self._is_fatal(index := listed[position]):
                continue
            begin_sample(position)
            try:
                loaded[position] = self._one(dataset, index, position)
            except Exception:
                loaded[position] = self.error(indices)
                if not self._skips:
                    seat.skip_the_rest()
            meter.lap(index)
        self._endpoint.end_sample()
        meter.end()
        return loaded

    def _is_fatal(self, index: Any) -> bool:
        return False

    def _complete(self, dataset: Any, indices: Any) -> list[Any]:
        samples = [self._ready_or_new(dataset, index, at) for at, index in enumerate(indices)]
        self.ready = None
        return samples

    def _ready_or_new(self, dataset: Any, index: Any, place: int) -> Any:
        if not self.ready or place not in self.ready:
            self._endpoint.begin_sample(place)
            sample = self._one(dataset, index, place)
            self._endpoint.end_sample()
            return sample
        if type(self.ready[place]) is SampleError:
            raise Relayed(self.ready.pop(place))
        return self.ready[place]

    def _one(self, dataset: Any, index: Any, place: int) -> Any:
        return self.seeder.load(dataset, index, place) if self.seeder else dataset[index]

    def _many(self, dataset: Any, indices: Any) -> Any:
        seeder = self.seeder
        return seeder.load_many(dataset, indices) if seeder else dataset.__getitems__(indices)

    def loaded(self, indices: Any) -> list[Any]:
        """The index of each sample that the last `load` returned."""
        return list_of(indices, self._batched)

    def error(self, indices: Any) -> SampleError:
        """For the exception that `load` has raised."""
        place = self._endpoint.sample_place()
        self._endpoint.end_sample()
        if isinstance(relayed := sys.exc_info()[1], Relayed):
            return relayed.error
        context = ""
        with contextlib.suppress(Exception):  # A task may be a slice, or an iterator.
            listed = [self._index_at(place - 1, indices)] if place > 0 else self.loaded(indices)
            context = f"While loading {self.describe(listed)}"
        return SampleError(self.worker, context)

    def describe(self, indices: list[Any]) -> str:
        inner = describe_inner(self.dataset, indices[0]) if len(indices) == 1 else ""
        return describe_indices(indices) + inner

    def _index_at(self, position: int, indices: Any) -> Any:
        return list_of(indices, self._batched)[position]
