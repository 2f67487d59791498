"""Predicts a loader's speed with other settings, by replaying its latest tasks and steps.

The replay follows torch's iterator: the workers get the tasks in turn, the trainer takes the
batches in order, and it sends one task for each batch that it takes. The time is then at least what
the cores need for all the work. With a seed, any free worker takes the next task or sample instead.
"""

import itertools
import math
import statistics
from dataclasses import dataclass, replace

from shmloader._stats.history import Record
from shmloader._stats.host import Host
from shmloader._stats.profile import Times
from shmloader._stats.stopwatch import RECENT

_MOST_WORKERS, _MOST_PREFETCH = 64, 64
# What a batch costs the trainer once it comes from a worker.
_RECEIVING_SECONDS = 30e-6
_SEEDING_SECONDS = 12e-6  # For a sample.
# Workers share only samples that take far longer than copying them does.
_LEAST_SHARED_SECONDS, _SHARED_SECONDS_PER_BYTE = 200e-6, 2e-9


@dataclass(frozen=True)
class Pipeline:
    """Times are mean seconds for a batch."""

    workers: int
    prefetch: int
    cores: float
    worker_cores: float
    epoch: int  # In batches.
    cpu: float
    io: float
    collate: float
    sending: float
    step: float
    sampler: float
    receiving: float
    trainer_cpu: float
    # The latest tasks and steps, each as a multiple of their mean.
    tasks: tuple[float, ...]
    steps: tuple[float, ...]
    # Among how many workers a task can be shared. With 0, it is for the worker that torch chose.
    parts: int
    slowest_sample: float

    @property
    def work(self) -> float:
        """The CPU time of a task."""
        return self.cpu + self.collate + self.sending

    @property
    def core_bound(self) -> float:
        return max(self.work / self.worker_cores, (self.work + self.trainer_cpu) / self.cores)

    def seconds(self) -> float:
        if not self.workers:
            return self.work + self.io + self.step + self.sampler + self.receiving
        tasks, steps = itertools.cycle(self.tasks), itertools.cycle(self.steps)
        load, ahead = self.work + self.io, self.workers * self.prefetch
        usual = load * statistics.median(self.tasks)
        length, now = min(self.epoch, RECENT), 0.0
        for _ in range(epochs := math.ceil(RECENT / length)):
            free_at, sent_at = [now] * self.workers, [now] * ahead
            for number in range(length):
                seconds = load * next(tasks)
                if self.parts > 1:
                    # All the workers are then one pool, but nobody can help with a slow sample.
                    start = max(free_at[0], sent_at[number])
                    free_at[0] = start + seconds / self.workers
                    longest = min(max(seconds - usual, 0), self.slowest_sample)
                    ready_at = max(free_at[0], start + longest + min(seconds, usual) / self.parts)
                else:
                    worker = free_at.index(min(free_at)) if self.parts else number % self.workers
                    ready_at = free_at[worker] = max(free_at[worker], sent_at[number]) + seconds
                now = max(now, ready_at) + self.receiving + self.sampler
                sent_at.append(now)
                now += self.step * next(steps)
        return max(now / length / epochs, self.core_bound)


def _relative(values: list[float]) -> tuple[float, ...]:
    mean = statistics.fmean(values or [0])
    return tuple(value / mean for value in values) if mean > 0 else (1.0,)


class Model:
    """Make one only if `record` has a batch, a step and a task."""

    def __init__(self, record: Record, host: Host, worker_bytes: int, batch_bytes: int) -> None:
        latest, arguments = record.latest, record.arguments
        self.arguments, self.host, self.times = arguments, host, Times.of(latest)
        self.record, self.batches = record, latest["batches"]
        self.notes = [note for note in record.notes if note.ended_at > record.changed_at]
        self._worker_bytes, self._batch_bytes = worker_bytes, batch_bytes
        times, batches, tasks = self.times, latest["batches"], latest["tasks"]
        # The step after the last batch before a `break` was not seen.
        self.times = times = replace(times, step=times.step * batches / latest["steps"])
        # Sending waits for a core as often as the rest does.
        collate = max(times.collate - times.collate_io - times.collate_core_wait, 0)
        queued = times.core_wait + times.collate_core_wait
        on_cpu = 1 - queued / (queued + times.cpu + collate + times.sending or 1)
        trainer_cpu = latest["cpu"] / (latest["cpu_wall"] or 1) * (times.total - times.startup)
        if not arguments.workers:
            trainer_cpu = max(trainer_cpu - times.cpu - collate, 0)
        self.now = Pipeline(
            workers=arguments.workers,
            prefetch=(arguments.prefetch or 2) if arguments.in_order else _MOST_PREFETCH,
            cores=host.cores,
            worker_cores=min(record.worker_cores or math.inf, host.cores),
            epoch=max(round(record.epoch), 1),
            cpu=times.cpu / tasks,
            io=(times.io + times.collate_io) / tasks,
            collate=collate / tasks,
            sending=times.sending * on_cpu / tasks,
            step=times.step / batches,
            sampler=times.sampler / batches,
            receiving=times.receiving / batches,
            trainer_cpu=trainer_cpu / batches,
            # Where workers have shared tasks, those times are of parts of batches.
            tasks=_relative([] if latest["shares"] else [seconds for _, seconds in record.tasks]),
            steps=_relative(record.steps),
            parts=0,
            slowest_sample=max((it.seconds for it in self.notes if not it.timed_out), default=0.0),
        )
        if arguments.shares_work:
            self.now = replace(self.now, parts=self._parts_with_a_seed())
        self._seconds_now = self.now.seconds()
        # Prefetched batches and other workers hide some of a death from the trainer. The rest is
        # a wait that the tasks which were finished do not explain.
        unexplained = times.total - times.startup - self._seconds_now * batches
        self.lost = max(min(times.lost, times.waiting, unexplained), 0)
        self.running = times.total - times.startup - self.lost

    def _parts_with_a_seed(self) -> int:
        samples = self.arguments.samples_in_a_task
        least = _LEAST_SHARED_SECONDS * samples + _SHARED_SECONDS_PER_BYTE * self._batch_bytes
        return samples if self.now.cpu + self.now.io > least else 1

    def gain_by_a_seed(self) -> float:
        arguments = self.arguments
        if arguments.is_stream or not (arguments.could_take_a_seed and arguments.in_order):
            return 1.0
        cpu = self.now.cpu + _SEEDING_SECONDS * arguments.samples_in_a_task
        return self.gain(parts=self._parts_with_a_seed(), cpu=cpu)

    @property
    def is_core_bound(self) -> bool:
        return self.now.core_bound * 1.1 > self._seconds_now

    def gain_by_saving(self, seconds: float) -> float:
        return self.times.total / (self.times.total - seconds or math.inf)

    def gain(self, **changes: object) -> float:
        """How many times as fast the loop would be with these fields of the Pipeline changed."""
        now, times = self.now, self.times
        then = replace(now, **changes)  # type: ignore[arg-type]
        startup = times.startup
        if not now.workers and then.workers:
            then = replace(then, receiving=now.receiving + _RECEIVING_SECONDS)
        elif now.workers and not self.arguments.persistent:
            startup *= then.workers / now.workers
        running = self.running * then.seconds() / self._seconds_now
        return times.total / (startup + self.lost + max(running, times.step) or math.inf)

    def fits(self, workers: int, prefetch: int) -> bool:
        """Whether what these settings add would take at most half of the free memory."""

        def size(workers: int, prefetch: int) -> int:
            return workers * (self._worker_bytes + prefetch * self._batch_bytes)

        more = size(workers, prefetch) - size(self.arguments.workers, self.arguments.prefetch)
        return self.host.free_bytes is None or more <= self.host.free_bytes // 2

    def gains_by_workers(self, **changes: object) -> dict[int, float]:
        counts = {
            self.arguments.workers or 1,
            math.ceil(self.host.cores),
            *(1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64),
        }
        useful = self.now.epoch * (self.now.parts or 1)
        most = max(min(_MOST_WORKERS, useful), self.arguments.workers)
        possible = (
            n
            for n in sorted(counts)
            if n == 1 or (n <= most and self.fits(n, self.arguments.prefetch or 2))
        )
        return {n: self.gain(workers=n, **changes) for n in possible}

    def gains_by_prefetch(self) -> dict[int, float]:
        depths = [n for n in (4, 8, 16, 32, _MOST_PREFETCH) if n > self.now.prefetch]
        possible = [self.now.prefetch, *(n for n in depths if self.fits(self.arguments.workers, n))]
        return {n: self.gain(prefetch=n) for n in possible}


def cheapest(gains: dict[int, float], within: float = 1.05) -> tuple[int, float]:
    """The lowest setting that is nearly as fast as the best, and its gain."""
    best = max(gains.values())
    return min((setting, gain) for setting, gain in gains.items() if gain * within >= best)
