"""What the stopwatches of a loader's iterators have measured, in bounded memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from shmloader._compat.iterator import LoaderArguments
from shmloader._slowest import keep_slowest
from shmloader._stats.stopwatch import RECENT, Stopwatch


@dataclass(frozen=True)
class Record:
    totals: Counter[str] = field(default_factory=Counter)
    slowest: dict[Any, float] = field(default_factory=dict)
    # The rest is only of the iterators since the settings last changed.
    arguments: LoaderArguments = field(default_factory=lambda: LoaderArguments(0))
    latest: Counter[str] = field(default_factory=Counter)
    steps: list[float] = field(default_factory=list)
    tasks: list[float] = field(default_factory=list)
    worker_cores: int = 0  # How many the workers may run on, or 0 if that is not known.

    def plus(self, watch: Stopwatch) -> "Record":
        before = self if watch.arguments == self.arguments else Record()
        more, totals, latest = watch.totals(), self.totals.copy(), before.latest.copy()
        totals.update(more)
        latest.update(more)
        return Record(
            totals,
            keep_slowest(self.slowest, watch.slowest()),
            watch.arguments,
            latest,
            [*before.steps, *watch.steps.copy()][-RECENT:],
            [*before.tasks, *watch.tasks()][-RECENT:],
            len(watch.worker_cores) or before.worker_cores,
        )


class History:
    # Adding a stopwatch up takes a moment, so that waits until there are so many.
    _MOST_WATCHES = 8

    def __init__(self) -> None:
        # One tuple, so that another thread never sees a stopwatch in both parts.
        self._state: tuple[Record, list[Stopwatch]] = Record(), []

    def add(self, watch: Stopwatch) -> None:
        record, watches = self._state
        if len(watches) >= self._MOST_WATCHES:
            ended = [it for it in watches if it.owner() is None]
            for it in ended:
                record = record.plus(it)
            watches = [it for it in watches if it not in ended]
        self._state = record, [*watches, watch]

    def record(self) -> Record:
        record, watches = self._state
        for watch in watches:
            record = record.plus(watch)
        return record
