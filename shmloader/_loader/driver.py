"""Connects a loader's iterator to a WorkerPool.

The iterator owns everything here, through its queues and through the methods that we replace on it.
Nothing here holds the iterator strongly, so dropping the iterator ends its workers at once.
"""

import functools
import queue
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from shmloader._compat.iterator import LoaderIterator
from shmloader._compat.messages import MessageShape
from shmloader._dataset.segment import DatasetSegment, WorkerArgs
from shmloader._dataset.size import why_copied
from shmloader._errors import ShmLoaderError, warn
from shmloader._loader.device_feed import DeviceFeed
from shmloader._loader.interrupts import InterruptWatch
from shmloader._loader.pinning import PinnedResults
from shmloader._loader.queues import ResultQueue, RingEvent, RingQueue, TaskQueue
from shmloader._pool.diagnostics import TaskReader
from shmloader._pool.pool import WorkerPool
from shmloader._pool.supervisor import Supervisor
from shmloader._recovery.policy import Recovery, tolerance_for
from shmloader._recovery.successors import Successors
from shmloader._start.methods import gains_from_template
from shmloader._start.process import RingProcess
from shmloader._start.script_check import ScriptCheck
from shmloader._stats.counters import Counters
from shmloader._stats.stopwatch import Setup, Stopwatch
from shmloader._worker.config import Placeholder, Tolerance

# How long `iter()` waits for workers to import the script. After that, `next()` does.
_SCRIPT_SECONDS = 60.0


class Settings(NamedTuple):
    ring_bytes: int | None
    stall_warning: float | None
    tolerance: Tolerance
    counters: Counters
    device: str | None


def worker_process(
    start_method: str,
    main: Callable[..., None],
    loop: Callable[..., object] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: Settings,
) -> RingProcess | None:
    """The process that will run `loop` through `main`. None if no argument is a queue of ours."""
    given = (*args, *kwargs.values())
    queues = sorted((q for q in given if isinstance(q, RingQueue)), key=lambda q: q.serial)
    events = [event for event in given if isinstance(event, RingEvent)]
    if not queues and not events:
        return None
    if loop is None or len(queues) != 2 or len(events) != 1 or queues[1].is_bound:
        raise TypeError(
            "RingContext serves DataLoader workers, each of which is given a task queue of "
            "its own, one result queue and one event. Use multiprocessing for anything else."
        )
    # The result queue serves all the workers, so a loader makes it first.
    (results, tasks), [done] = queues, events
    if results.adapter is None:
        results.adapter = IteratorAdapter(
            (start_method, main), MessageShape.of(loop, args, kwargs), done, settings
        )
        results.bind(results.adapter.results)
    adapter: IteratorAdapter = results.adapter
    stand_ins = dict(zip(map(id, (tasks, results, done)), Placeholder, strict=True))
    call = (
        loop,
        [stand_ins.get(id(value), value) for value in args],
        {name: stand_ins.get(id(value), value) for name, value in kwargs.items()},
    )
    script_check = adapter.script_check if start_method != "fork" else None
    worker_args = WorkerArgs(call, adapter.dataset, start_method, may_ask=bool(script_check))
    recovery = adapter.recovery
    resumption = recovery.first_resumption() if recovery else None
    process = adapter.pool.add_worker(start_method, main, worker_args, adapter.dataset, resumption)
    if script_check:
        script_check.add(process, worker_args)
    tasks.bind(recovery.add_worker(process.handle, call) if recovery else TaskQueue(process.handle))
    done.handles.append(process.handle)
    return process


class IteratorAdapter:
    """Make it while the iterator's `__init__` is running, as it finds the iterator on the stack."""

    def __init__(
        self,
        start: tuple[str, Callable[..., None]],
        shape: MessageShape,
        done: RingEvent,
        settings: Settings,
    ) -> None:
        ring_bytes, stall_warning, tolerance, counters, device = settings
        iterator = LoaderIterator.under_construction()
        if iterator:
            size, prefetch = iterator.num_workers, iterator.prefetch_factor
            all_counters = Counters.all_for(iterator.loader, counters)
        elif device:
            raise ShmLoaderError(
                "device= cannot be used here: shmloader does not know this iterator."
            )
        else:
            _warn_of_unknown_iterator()
            size, prefetch, all_counters = 1, 2, [counters]
        tolerance = tolerance_for(tolerance, shape, iterator)
        # Persistent workers start only once, so a template would save them nothing.
        template = bool(iterator and not iterator.persistent and gains_from_template(start[0]))
        causes = functools.partial(_why_copied, iterator)
        tasks = TaskReader(shape.describe_task, shape.indices, shape.is_stream, causes)
        self.pool = WorkerPool(size, prefetch, ring_bytes, all_counters, tasks, template, tolerance)
        # A worker that can be replaced sends a report with each result.
        sent = replace(shape, with_state=True) if tolerance.replaces_workers else shape
        self.results = ResultQueue(self.pool, sent, supervised=iterator is not None)
        self.dataset = DatasetSegment(size, iterator.users_objects if iterator else None)
        self.script_check = ScriptCheck() if iterator else None
        self.recovery: Recovery | None = None
        if iterator and tolerance.replaces_workers:
            successors = Successors(self.pool, iterator, start, self.dataset, done)
            self.recovery = Recovery(self.pool, iterator, successors, tolerance, shape)
            self.results.unwrap = self.recovery.unwrap
        if iterator:
            self._attach(iterator, stall_warning, shape, device)

    def _attach(
        self,
        iterator: LoaderIterator,
        stall_warning: float | None,
        shape: MessageShape,
        device: str | None,
    ) -> None:
        if device:
            iterator.turn_pinning_off()
        setup = Setup(
            iterator.num_workers,
            iterator.prefetch_factor,
            iterator.persistent,
            shape.is_stream,
            iterator.in_order,
            iterator.pins,
        )
        self._stopwatch = self.pool.stopwatch = stopwatch = Stopwatch(setup, self.pool)
        for counters in self.pool.counters:
            counters.watch(stopwatch)
        check, recovery = functools.partial(self._check, iterator), self.recovery
        supervisor = Supervisor(
            self.pool,
            self.results,
            stopwatch,
            iterator.timeout,
            stall_warning,
            check,
            bool(recovery),
        )
        watch = InterruptWatch(iterator, self.pool.processes)
        # The supervisor can hold batches. Only the iterator refers to it, so that
        # `LoaderIterator.end` can free them.
        reset = functools.partial(self._reset, iterator, supervisor, watch)
        step, wait = watch.next_batch, supervisor.next_result
        if recovery:
            step = functools.partial(recovery.next_batch, step)
            wait = functools.partial(recovery.next_result, wait)
        step = functools.partial(stopwatch.next_batch, step)
        if not device:
            iterator.intercept(step, wait, reset)
            iterator.when_gone(self.pool.shut_down)
            return
        # The stopwatch takes the mover's time for the step's: most of it is a wait for the device.
        feed = DeviceFeed(device, self.pool, supervisor, shape, iterator.in_order)
        iterator.intercept(*feed.around(step, wait, reset))
        iterator.when_gone(feed.shut_down)

    def _reset(
        self,
        iterator: LoaderIterator,
        supervisor: Supervisor,
        watch: InterruptWatch,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The start of an epoch. The iterator's `__init__` calls it for the first."""
        if self.pool.is_inherited and iterator.is_torchs:
            iterator.construct_again(iterator.loader)
            return
        if supervisor.source is None:
            self._workers_started(iterator, supervisor)
        else:
            if supervisor.between_epochs:
                # An interrupt cut the last reset short. The iterator would take the workers'
                # answers to that reset for answers to this one, and then old batches for new ones.
                supervisor.discard_results()
            self.dataset.refresh()
        supervisor.set_between_epochs(True)
        if self.recovery:
            self.recovery.before_epoch()
        self._stopwatch.start_epoch(functools.partial(iterator.reset, *args, **kwargs))
        if self.recovery:
            self.recovery.begin_epoch()
        supervisor.set_between_epochs(False)
        self.pool.begin_epoch()
        watch.begin_epoch()

    def _workers_started(self, iterator: LoaderIterator, supervisor: Supervisor) -> None:
        iterator.mute_sigchld()
        source = iterator.results()
        pinned = isinstance(source, queue.Queue)
        supervisor.source = PinnedResults(source) if pinned else source
        if pinned:
            self.pool.inbox.note_copies()
        assert self.script_check
        self.script_check.wait(min(iterator.timeout or _SCRIPT_SECONDS, _SCRIPT_SECONDS))
        dataset = self.dataset
        dataset.workers_started()
        at_its_end = None if iterator.persistent else self.pool.inbox.note_last_task
        iterator.intercept_sampler(functools.partial(self._stopwatch.next_indices, at_its_end))
        if not iterator.persistent:
            # There is no later epoch to refresh it for. From now on only the handles keep it.
            self.dataset = DatasetSegment()
        if dataset.refusal:
            warn(f"each worker gets its own copy of some of the dataset: {dataset.refusal}.")

    def _check(self, iterator: LoaderIterator) -> None:
        assert self.script_check
        try:
            self.script_check.poll()
        except Exception as error:
            self.pool.fail(error)
        try:
            self.pool.check(self.recovery.survive if self.recovery else None)
        except Exception:
            if self.pool.failure:
                iterator.retire()
            raise
        if iterator.pin_thread_died():
            raise RuntimeError("Pin memory thread exited unexpectedly")


def _why_copied(iterator: LoaderIterator | None) -> str:
    return why_copied(iterator and iterator.dataset)


@functools.cache
def _warn_of_unknown_iterator() -> None:
    warn(
        "these workers were not started by a DataLoader iterator that shmloader knows. Batches "
        "still use the ring, but stall_warning and the waiting time in stats() will not work, and "
        "a worker's death may be reported without its cause."
    )
