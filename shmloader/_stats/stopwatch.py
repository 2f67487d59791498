"""Where the time of one iterator goes: the trainer's, and that of its workers."""

import collections
import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter, process_time
from typing import Any, Protocol

from shmloader import _core
from shmloader._compat.iterator import LoaderArguments
from shmloader._slowest import Note, label_of, read_notes, worth_keeping
from shmloader._stats.settings import prefix_of_settings
from shmloader._stats.threads import ThreadWatch

# How many of the latest steps and tasks are kept.
RECENT = 512
_TOTALS = ("tasks", "shares", "samples", "collate", "sending")
_PROBED = [
    f"{part}_{what}" for part in ("samples", "collate") for what in ("probed", "io", "core_wait")
]


class Timed(Protocol):
    def timing(self) -> _core.Timing: ...


# Takes a lane, a name, a start and a length. Lane 0 is the trainer's, and lane n + 1 worker n's.
Tracer = Callable[[int, str, float, float], None]


class Stopwatch:
    """It runs until `owner` is gone. Any thread may read it."""

    def __init__(self, arguments: LoaderArguments, owner: object) -> None:
        self.arguments, self.owner = arguments, weakref.ref(owner)
        self.tracer: Tracer | None = None
        self.steps: collections.deque[float] = collections.deque(maxlen=RECENT)
        self.worker_cores: set[int] = set()
        self.threads, self.prefix = ThreadWatch(), prefix_of_settings()
        self.is_starting = bool(arguments.workers)  # Whether some worker is not yet ready.
        self._tasks: collections.deque[tuple[float, ...]] = collections.deque(maxlen=RECENT)
        self._timed: dict[Timed, list[int]] = {}  # Each one's lane, and its tasks that we have.
        self._first: list[Timed] = []  # The workers whose start is the iterator's start-up.
        self._successors: dict[Timed, float] = {}  # When each was made, until it dies.
        self._notes: list[Note] = []  # Those that the workers' meters no longer have.
        self._batches = self._steps = self._epochs = self._deaths = self._timeouts = 0
        self._step = self._sampler = self._startup = self._overhead = 0.0
        self._waited = self._waited_for_start = self._lost = 0.0
        self._accounted = 0.0  # For the sampler and for waiting, during the present call.
        self._left_at: float | None = None
        self.made_at = self._entered_at = perf_counter()
        self._cpu = self._cpu_wall = 0.0
        self._cpu_mark: tuple[float, float] | None = None

    def add(self, timed: Timed, worker: int | None) -> None:
        self._timed[timed] = [0 if worker is None else worker + 1, 0]
        if self._epochs:
            self._successors[timed] = perf_counter()
        else:
            self._first.append(timed)

    def note_death(
        self, endpoint: _core.TrainerEndpoint, indices: Sequence[Any], sample_timeout: float | None
    ) -> None:
        """Call this before the worker is replaced. `indices` are those that it was loading."""
        now, status, ready_at = perf_counter(), endpoint.status(), endpoint.timing().ready_at
        self._deaths += 1
        self._lost += (ready_at or now) - self._successors.pop(endpoint, ready_at or now)
        if not ready_at:
            self._first = [timed for timed in self._first if timed is not endpoint]
        elif status.phase is not _core.Phase.IDLE:
            # A worker adds a phase to its totals as the phase ends, so this one is the remainder.
            self._lost += max(now - ready_at - sum(status.nanoseconds[_core.Phase.IDLE :]) / 1e9, 0)
        if status.timed_out and sample_timeout:
            self._timeouts += 1
            if indices:
                label = label_of(list(indices) if len(indices) > 1 else indices[0])
                self._notes.append(Note(now, sample_timeout * len(indices), label, timed_out=True))

    @contextlib.contextmanager
    def starting_an_epoch(self) -> Iterator[None]:
        began, self._left_at, self._accounted = perf_counter(), None, 0.0
        if not self._epochs and self.arguments.workers:
            self._startup += began - self.made_at
            self._trace("start workers", self.made_at, began)
        if self._epochs:
            self._notes = worth_keeping(self.notes())  # The workers now begin their lists afresh.
        self._epochs += 1
        waited = self._waited - self._waited_for_start
        yield
        # Persistent workers answer the start of an epoch. The rest is the sampler's `__iter__`.
        self._waited_for_start = self._waited - waited
        self._sampler += perf_counter() - began - self._accounted
        self._cpu_mark = process_time(), perf_counter()

    def enter_next(self) -> None:
        """The training step has ended, and the loop asks for a batch."""
        self._entered_at = began = perf_counter()
        if (left_at := self._left_at) is not None:
            self.steps.append(took := began - left_at)
            self._step += took
            self._steps += 1
            if self.tracer:
                self._trace("step", left_at, began)
        self._left_at, self._accounted = None, 0.0

    def leave_next(self) -> None:
        """The loop gets its batch."""
        self._left_at = now = perf_counter()
        self._overhead += now - self._entered_at - self._accounted
        self._batches += 1
        if self.tracer:
            self._trace("next", self._entered_at, now)
            if self._batches % 16 == 0:
                self.collect()

    def note_sampler(self, began: float) -> None:
        took = perf_counter() - began
        self._sampler += took
        self._accounted += took
        if self.tracer:
            self.tracer(0, "sampler", began, took)

    def note_wait(self, began: float, ended: float) -> None:
        self._waited += ended - began
        self._accounted += ended - began
        if self.is_starting:
            ready_at = max((it.timing().ready_at or ended for it in self._first), default=began)
            self._waited_for_start += max(min(ready_at, ended) - began, 0)
            self.is_starting = ready_at > began

    def end_epoch(self) -> None:
        """In place of `leave_next`."""
        now = perf_counter()
        if self.arguments.workers:
            self._startup += now - self._entered_at - self._accounted  # Ending the workers.
        self._trace("next", self._entered_at, now)
        self.collect()
        self._cpu_mark = None

    def _trace(self, name: str, began: float, ended: float) -> None:
        if self.tracer:
            self.tracer(0, name, began, ended - began)

    def collect(self) -> None:
        """Read the workers' latest tasks. Call it now and then, on the thread that iterates."""
        if mark := self._cpu_mark:
            self._cpu_mark = cpu, now = process_time(), perf_counter()
            self._cpu += cpu - mark[0]
            self._cpu_wall += now - mark[1]
        for timed, seen in self._timed.items():
            timing = timed.timing()
            tasks, seen[1] = timing.tasks_since(seen[1]), timing.tasks
            self._tasks.extend(tasks)
            for start, *parts in tasks if self.tracer else ():
                for name, seconds in zip(("samples", "collate", "send"), parts, strict=True):
                    if self.tracer and seconds:
                        self.tracer(seen[0], name, start, seconds)
                    start += seconds

    def tasks(self) -> list[tuple[float, float]]:
        """The start and the seconds of the latest tasks, in order."""
        tasks = list(self._tasks)
        for timed, (_, seen) in self._timed.copy().items():
            tasks += timed.timing().tasks_since(seen)
        return [(task[0], sum(task[1:])) for task in sorted(tasks)]

    def notes(self) -> list[Note]:
        return self._notes + [
            it for timed in self._timed.copy() for it in read_notes(timed.timing())
        ]

    def totals(self) -> Counter[str]:
        """Counts and seconds, which can be added to those of other iterators."""
        totals: Any = Counter(
            {
                "epochs": self._epochs,
                "batches": self._batches,
                "steps": self._steps,
                "step": self._step,
                "sampler": self._sampler,
                "startup": self._startup + self._waited_for_start,
                "overhead": self._overhead,
                "waited": self._waited,
                "waited_for_start": self._waited_for_start,
                "cpu": self._cpu,
                "cpu_wall": self._cpu_wall,
                "deaths": self._deaths,
                "timeouts": self._timeouts,
                "lost": self._lost,
                **self.threads.totals.copy(),
            }
        )
        for successor, made_at in self._successors.copy().items():
            totals["lost"] += (successor.timing().ready_at or made_at) - made_at
        timings = [timed.timing() for timed in self._timed.copy()]
        for timing in timings:
            totals.update({name: getattr(timing, name) for name in _TOTALS})
            totals.update(dict(zip(_PROBED, timing.probed(), strict=True)))
        totals["tasks"] -= totals["shares"]  # So that each batch counts once.
        endpoints = (it for it in self._timed.copy() if isinstance(it, _core.TrainerEndpoint))
        totals["receiving"] = sum(it.receiving_seconds() for it in endpoints)
        # If every worker's first batch is slow, the dataset opens something on first use.
        later = totals["tasks"] - len(timings)
        if len(timings) > 1 and later > 0 and not totals["shares"]:
            firsts = [timing.first_samples for timing in timings]
            usual = (totals["samples"] - sum(firsts)) / later
            if min(firsts) > 5 * usual:
                totals["opening"] = min(min(firsts) - usual, self._waited - self._waited_for_start)
        return totals  # type: ignore[no-any-return]
