"""Keeps an epoch going past dead workers and bad samples, as far as the options allow."""

import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shmloader._compat.iterator import LoaderIterator
from shmloader._compat.messages import EndOfIterable, MessageShape
from shmloader._errors import ShmLoaderError, warn
from shmloader._pool.diagnostics import Death
from shmloader._pool.pool import WorkerPool
from shmloader._pool.worker_handle import WorkerHandle
from shmloader._recovery.bad_samples import BadSamples, log
from shmloader._recovery.journal import Journal
from shmloader._recovery.successors import Successors
from shmloader._start.process import RingProcess
from shmloader._worker.config import BadIndices, Resumption, Spares, Tolerance

# The spares are so many indices from each of an epoch's first tasks.
_SPARES_PER_TASK = 8


def tolerance_for(
    wanted: Tolerance, shape: MessageShape, iterator: LoaderIterator | None
) -> Tolerance:
    """What can be had of `wanted` with this loader. Raises if workers cannot be replaced."""
    if wanted != Tolerance() and not shape.is_understood:
        raise ShmLoaderError(
            "max_restarts, max_bad_samples and sample_timeout cannot be used here: shmloader does "
            "not know this loader's worker loop."
        )
    if wanted.max_bad_samples and shape.is_stream:
        warn("max_bad_samples has no effect on an IterableDataset, whose samples have no indices.")
        wanted = replace(wanted, max_bad_samples=0)
    if wanted.replaces_workers and (iterator is None or shape.with_state):
        reason = (
            "torchdata's workers send their state in increments, which a successor cannot continue"
            if shape.with_state
            else "shmloader does not know this loader's iterator"
        )
        raise ShmLoaderError(f"max_restarts and max_bad_samples cannot be used here: {reason}.")
    return wanted


class Recovery:
    def __init__(
        self,
        pool: WorkerPool,
        iterator: LoaderIterator,
        successors: Successors,
        tolerance: Tolerance,
        shape: MessageShape,
    ) -> None:
        self._iterator, self._successors = iterator, successors
        self._pool, self._tolerance, self._shape = pool, tolerance, shape
        self._bad = BadSamples(tolerance.max_bad_samples, pool.counters)
        self._journals: list[Journal] = []
        self._restarts = 0  # In this epoch, as are the next three.
        self._deaths: Counter[Any] = Counter()  # By sample.
        self._suspects: set[int] = set()  # Tasks that have killed a worker at no known sample.
        self._findings: dict[int, bytes] = {}  # By task, until its batch is delivered.
        self._spares = Spares()
        self._last_received: Any = None

    def first_resumption(self) -> Resumption:
        return Resumption(bad=BadIndices(self._bad.known))

    def add_worker(self, handle: WorkerHandle, call: Any) -> Journal:
        self._successors.calls.append(call)
        self._journals.append(Journal(handle, self._shape.is_stream))
        return self._journals[-1]

    def before_epoch(self) -> None:
        self._restarts = 0
        if self._tolerance.max_bad_samples:
            for journal in self._journals:
                journal.held = []  # Until we know the spares, which must come first.

    def begin_epoch(self) -> None:
        """Call this once the iterator has put its first tasks."""
        self._deaths.clear()
        self._findings.clear()
        self._suspects.clear()
        if not self._tolerance.max_bad_samples:
            return
        held = [(task, journal) for journal in self._journals for task in journal.held or ()]
        held.sort(key=lambda pair: pair[0][0])
        first = (self._shape.indices(task) or [] for task, _ in held)
        self._spares = Spares([index for indices in first for index in indices[:_SPARES_PER_TASK]])
        for journal in self._journals:
            journal.held = None
            journal.notify(self._spares)
        for task, journal in held:
            journal.put(task)

    def unwrap(self, item: Any) -> Any:
        """The result as the iterator expects it, or None. The pin thread may call this."""
        label, answer = item
        if isinstance(label, ShmLoaderError):
            self._pool.fail(label)
            return None
        data, worker, report = answer
        task_id = self._shape.task_id(item)
        if not self._journals[worker].accept(task_id, isinstance(data, EndOfIterable), report):
            return None
        if report and report[3] and task_id is not None:
            self._findings[task_id] = report[3]
        return label, data

    def next_result(self, wait: Callable[[], Any]) -> Any:
        item = wait()
        self._last_received = item[0]
        return item

    def next_batch(self, step: Callable[[], Any]) -> Any:
        """Raises in place of a batch that has needed more bad samples than are allowed."""
        batch = step()
        if self._findings:
            task_id = self._iterator.last_delivered()
            if found := self._findings.pop(
                self._last_received if task_id is None else task_id, b""
            ):
                findings, unfilled = pickle.loads(found)
                new = [key for key, _ in findings if not self._bad.is_known(key)]
                try:
                    self._bad.count(findings, unfilled)
                finally:
                    self._announce(list(filter(self._bad.is_known, new)))
        return batch

    def _announce(self, keys: list[Any]) -> None:
        for journal in self._journals if keys else ():
            journal.notify(BadIndices(keys))

    def survive(self, process: RingProcess) -> None:
        """Replace a worker that has died, or else fail the pool."""
        worker = process.handle.index
        if process.handle.endpoint.has_results():
            return  # Those are received first.
        if not self._journals[worker].has_work:
            process.handle.is_vacant = True
            return  # It is replaced when it gets a task.
        death = self._pool.describe_death(process, self._spares.indices)
        # With no pid, Ctrl-C broke into its start.
        if process.pid is not None and (refusal := self._judge(death)):
            self._pool.fail(death.error(refusal))
            return
        resumption = replace(
            self._journals[worker].resumption(),
            bad=BadIndices(self._bad.known),
            spares=self._spares,
            suspects=set(self._suspects),
        )
        try:
            self._successors.start(worker, resumption, self._journals[worker])
        except Exception as error:
            self._pool.fail(death.error(f"Its successor could not be started: {error!r}."))
            return
        for counters in self._pool.counters:
            counters.restarts += 1
        log.warning("shmloader: a worker has been replaced.\n%s", death.details)

    def _judge(self, death: Death) -> str:
        """Why the worker may not be replaced, or ""."""
        most, skips = self._tolerance.max_restarts, self._tolerance.max_bad_samples > 0
        may_restart = self._restarts < most
        samples = self._samples_of(death)
        self._deaths.update(samples)
        if len(samples) > 1 and (task_id := death.activity.task_id) is not None:
            is_new = task_id not in self._suspects
            self._suspects.add(task_id)
            if is_new and skips and not may_restart:
                return ""  # The successor will find the sample.
        elif samples and (self._deaths[samples[0]] > 1 or (skips and not may_restart)):
            if not skips:
                return "The same sample has now killed a worker twice, so it is not tried again."
            if self._deaths[samples[0]] > len(self._journals) + 2:
                return "Workers do not recognise this index as a bad one. Use ints or strings."
            if not self._bad.condemn(samples[0], death):
                return f"That is {self._bad.beyond_the_budget}."
            self._announce(samples)
            return ""
        if not may_restart:
            if not most:
                return "The worker was not at a sample, so only max_restarts could replace it."
            return f"This epoch has had the {most} restarts that max_restarts allows."
        self._restarts += 1
        return ""

    def _samples_of(self, death: Death) -> list[Any]:
        """Keys for the samples that the worker was loading."""
        activity = death.activity
        if self._shape.is_stream:
            return [(activity.task_id, activity.place)] * (activity.place > 0)
        return list(dict.fromkeys(activity.indices))
