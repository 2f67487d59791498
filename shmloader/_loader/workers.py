"""Turns an iterator's request for a process into a worker on the ring."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shmloader._compat.driven import under_construction
from shmloader._compat.iterator import LoaderIterator
from shmloader._compat.messages import MessageShape
from shmloader._dataset.segment import DatasetSegment, WorkerArgs
from shmloader._errors import ShmLoaderError, warn
from shmloader._loader.auto_workers import adjust_workers
from shmloader._loader.driver import Choices, Driver
from shmloader._loader.queues import ResultQueue, RingEvent, RingQueue, TaskQueue
from shmloader._loader.seeding import seed_for
from shmloader._options import Options
from shmloader._pool.diagnostics import TaskReader
from shmloader._pool.pool import WorkerPool
from shmloader._recovery.policy import options_for
from shmloader._start.process import RingProcess
from shmloader._stats.counters import Counters
from shmloader._worker.config import Placeholder
from shmloader._worker.main import main


def choose_worker_count(counters: Counters) -> None:
    """For num_workers="auto". Call this while an iterator is about to make its workers."""
    if found := under_construction():
        iterator = LoaderIterator(*found)
        if iterator.is_torchs and adjust_workers(iterator.loader, counters):
            iterator.set_worker_count(iterator.loader.num_workers)


def worker_process(
    loop: Callable[..., object] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    counters: Counters,
    choices: Choices,
) -> RingProcess | None:
    """The process that will run `loop`. None if no argument is a queue of ours."""
    given = (*args, *kwargs.values())
    queues = sorted((q for q in given if isinstance(q, RingQueue)), key=lambda q: q.serial)
    events = [event for event in given if isinstance(event, RingEvent)]
    if not queues and not events:
        return None
    if loop is None or len(queues) != 2 or len(events) != 1 or queues[1].role:
        raise TypeError(
            "RingContext serves DataLoader workers, each of which is given a task queue of "
            "its own, one result queue and one event. Use multiprocessing for anything else."
        )
    # The result queue serves all the workers, so a loader makes it first.
    (results, tasks), [done] = queues, events
    if results.owner is None:
        shape, found = MessageShape.of(loop, args, kwargs), under_construction()
        options = replace(options, seed=seed_for(options.seed, shape.is_stream))
        options = options_for(options, shape, iterator_is_known=bool(found))
        if found:
            iterator = LoaderIterator(*found)
            driver = Driver(iterator, shape, results, options, counters, choices)
            # The iterator owns its driver, which the pin thread must not keep alive.
            results.owner, done.pool = weakref.proxy(driver), driver.pool
        else:
            results.owner = _Unsupervised(shape, results, options, counters)
            done.pool = results.owner.pool
    stand_ins = dict(zip(map(id, (tasks, results, done)), Placeholder, strict=True))
    call = (
        loop,
        [stand_ins.get(id(value), value) for value in args],
        {name: stand_ins.get(id(value), value) for name, value in kwargs.items()},
    )
    process, tasks.role = results.owner.add_worker(call)
    return process


class _Unsupervised:
    """The workers of an iterator that we cannot find, and so cannot drive."""

    def __init__(
        self, shape: MessageShape, results: RingQueue, options: Options, counters: Counters
    ) -> None:
        if options.device or options.seed is not None:
            name = "device" if options.device else "seed"
            raise ShmLoaderError(
                f"{name}= cannot be used here: shmloader does not know this iterator."
            )
        _warn_of_unknown_iterator()
        reader = TaskReader(shape.describe_task, shape.indices, shape.is_stream)
        self.pool = WorkerPool(1, 2, options, [counters], reader)
        self._method, self._dataset = str(options.start_method), DatasetSegment()
        results.role = ResultQueue(self.pool, shape, recovery=None, supervised=False)

    def add_worker(self, call: Any) -> tuple[RingProcess, TaskQueue]:
        args = WorkerArgs(call, self._dataset, self._method)
        process = self.pool.add_worker(self._method, main, (args, None), keep=self._dataset)
        return process, TaskQueue(self.pool, process.handle.index, table=None, recovery=None)


@functools.cache
def _warn_of_unknown_iterator() -> None:
    warn(
        "these workers were not started by a DataLoader iterator that shmloader knows. Batches "
        "still use the ring, but stall_warning and the waiting time in stats() will not work, and "
        "a worker's death may be reported without its cause."
    )
