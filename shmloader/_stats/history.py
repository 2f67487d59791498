"""What the stopwatches of a loader's iterators have measured, in bounded memory."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shmloader._compat.iterator import LoaderArguments
from shmloader._slowest import Note, worth_keeping
from shmloader._stats.stopwatch import RECENT, Stopwatch


@dataclass(frozen=True)
class Record:
    totals: Counter[str] = field(default_factory=Counter)
    notes: list[Note] = field(default_factory=list)
    # The rest is only of the iterators since the settings last changed.
    arguments: LoaderArguments = field(default_factory=lambda: LoaderArguments(0))
    latest: Counter[str] = field(default_factory=Counter)
    changed_at: float = 0.0
    epoch: float = 0.0  # In batches.
    steps: list[float] = field(default_factory=list)
    tasks: list[tuple[float, float]] = field(default_factory=list)  # Each one's start and seconds.
    worker_cores: int = 0  # How many the workers may run on, or 0 if that is not known.
    prefix: str = ""  # What the user writes in front of `num_workers` and its like.

    def plus(self, watch: Stopwatch) -> "Record":
        before = self if watch.arguments == self.arguments else Record(changed_at=watch.made_at)
        more, totals, latest = watch.totals(), self.totals.copy(), before.latest.copy()
        totals.update(more)
        latest.update(more)
        return Record(
            totals,
            worth_keeping([*self.notes, *watch.notes()]),
            watch.arguments,
            latest,
            before.changed_at,
            latest["batches"] / (latest["epochs"] or 1),
            [*before.steps, *watch.steps.copy()][-RECENT:],
            [*before.tasks, *watch.tasks()][-RECENT:],
            len(watch.worker_cores) or before.worker_cores,
            watch.prefix,
        )

    def since(self, moment: float, totals_then: Mapping[str, float]) -> "Record":
        totals = self.totals - Counter(totals_then)
        latest = self.latest if self.changed_at > moment else totals
        return replace(
            self,
            totals=totals,
            notes=[note for note in self.notes if note.ended_at > moment],
            latest=latest,
            epoch=max(self.epoch, latest["batches"] / (latest["epochs"] or 1)),
            steps=self.steps[max(len(self.steps) - latest["steps"], 0) :],
            tasks=[task for task in self.tasks if sum(task) > moment],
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
