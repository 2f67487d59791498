"""Running totals for a loader or a context. The native endpoints count the batches."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypedDict

from shmloader import _core
from shmloader._stats import BadSample
from shmloader._stats.history import History, Record
from shmloader._stats.stopwatch import Stopwatch, Tracer

_ATTRIBUTE = "_shmloader_counters"

# Each is called with a loader and its own counters, whenever that loader makes an iterator.
observers: list[Callable[[Any, Counters], None]] = []


def _counts(endpoint: _core.TrainerEndpoint) -> dict[str, float]:
    zero_copy, copied, streamed = endpoint.batches()
    seconds = [nanoseconds / 1e9 for nanoseconds in endpoint.status().nanoseconds]
    return {
        "zero_copy": zero_copy,
        "copied": copied,
        "streamed": streamed,
        "bytes": endpoint.bytes(),
        "loading_seconds": seconds[_core.Phase.LOADING],
        "sending_seconds": seconds[_core.Phase.SENDING],
        "idle_seconds": seconds[_core.Phase.IDLE],
    }


class Mark(TypedDict):
    """Where some counters stood. A stored Stats holds one, so it has only built-in types."""

    counters: str
    moment: float
    totals: dict[str, float]
    counts: dict[str, float]
    restarts: int
    replaced: int


@dataclass(frozen=True)
class Reading:
    """What some counters have seen, from their start or from an earlier mark until `mark`."""

    record: Record
    counts: Counter[str]
    restarts: int
    replaced: tuple[BadSample, ...]
    worker_bytes: int  # The private memory of the largest worker.
    mark: Mark


class Counters:
    """Takes no lock, as a handle may close inside the garbage collector."""

    def __init__(self) -> None:
        self.id, self.has_run = uuid.uuid4().hex, False
        self._open: dict[_core.TrainerEndpoint, None] = {}
        self._closed: Counter[str] = Counter()
        self._sizes = 0, 0, 0
        self._largest_worker = 0
        self.history = History()
        self.judged: Mark | None = None  # As num_workers="auto" last decided.
        self.tracer: Tracer | None = None
        self.group: Counters | None = None  # It counts this loader together with others.
        self.restarts = 0
        self.replaced: list[BadSample] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A stored loader must name no private class. This unpickles as None: no counters yet.
        return type(None), ()

    @staticmethod
    def of(loader: Any) -> Counters:
        """The loader's own."""
        state = getattr(loader, "__dict__", {})
        own = state[_ATTRIBUTE] = state.get(_ATTRIBUTE) or Counters()
        return own

    @staticmethod
    def all_for(loader: Any, contexts: Counters | None) -> list[Counters]:
        """All that count for this loader. Its own come last."""
        own = Counters.of(loader)
        own.has_run = True
        for observer in observers:
            observer(loader, own)
        return list(filter(None, (contexts, own.group, own)))

    def watch(self, stopwatch: Stopwatch) -> None:
        self.history.add(stopwatch)
        stopwatch.tracer = self.tracer or stopwatch.tracer

    def open(self, endpoint: _core.TrainerEndpoint) -> None:
        self._open[endpoint] = None

    def note_sizes(self) -> None:
        self._sizes, self._largest_worker = self.sizes(), self.largest_worker_bytes()

    def close(self, endpoint: _core.TrainerEndpoint) -> None:
        if endpoint in self._open:
            self._open.pop(endpoint, None)
            self._closed.update(_counts(endpoint))

    def read(self, since: Mark | None = None) -> Reading:
        """A mark of other counters is taken to be from before these began."""
        moment, record, counts = perf_counter(), self.history.record(), self._counts()
        restarts, replaced = self.restarts, len(self.replaced)
        mark = Mark(
            counters=self.id,
            moment=moment,
            totals=dict(record.totals),
            counts=dict(counts),
            restarts=restarts,
            replaced=replaced,
        )
        first = 0
        if since and since["counters"] == self.id:
            record = record.since(since["moment"], since["totals"])
            counts -= Counter(since["counts"])
            restarts, first = restarts - since["restarts"], since["replaced"]
        bad = tuple(self.replaced[first:replaced])
        return Reading(record, counts, restarts, bad, self.largest_worker_bytes(), mark)

    def _counts(self) -> Counter[str]:
        total = self._closed.copy()
        for endpoint in self._open.copy():
            total.update(_counts(endpoint))
        return total

    def statuses(self) -> list[_core.WorkerStatus]:
        """Those of the workers that are running."""
        return [endpoint.status() for endpoint in self._open.copy()]

    def largest_worker_bytes(self) -> int:
        sizes = (status.private_bytes for status in self.statuses())
        return max(self._largest_worker, *sizes, 0)

    def sizes(self) -> tuple[int, int, int]:
        """The most that the workers have held together: shared, shared and in use, and private."""
        endpoints = [
            (arena, endpoint.status())
            for endpoint in self._open.copy()
            if (arena := endpoint.arena())
        ]
        # An iterator's workers share one arena.
        arenas = dict(endpoints).values()
        committed = sum(status.control_bytes for _, status in endpoints)
        committed += sum(status.arena_peak_bytes for status in arenas)
        return (
            max(self._sizes[0], committed),
            max(self._sizes[1], sum(status.arena_peak_used for status in arenas)),
            max(self._sizes[2], sum(status.private_bytes for _, status in endpoints)),
        )
