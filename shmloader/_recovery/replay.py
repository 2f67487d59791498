"""The queues of a worker that can be replaced.

Each result goes with a report, from which the trainer can start a successor at that very point.
"""

import collections
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from shmloader import _core
from shmloader._compat.messages import ExceptionWrapper, MessageShape
from shmloader._errors import ShmLoaderError
from shmloader._recovery.fingerprint import fingerprint
from shmloader._recovery.messages import BadIndices, Findings, Report, Resumption, Spares
from shmloader._recovery.samples import ForgivingLoader, NoStandIn
from shmloader._recovery.stream_counters import StreamCounters
from shmloader._seeding import random_states
from shmloader._worker.config import WorkerConfig
from shmloader._worker.queues import ResultQueue, TaskQueue


class WorkerRecovery:
    """Goes to a worker as it starts. See `Recovers` in `_worker/main.py`."""

    def __init__(self, resumption: Resumption) -> None:
        self._resumption = resumption

    def sample_loader(
        self, endpoint: _core.WorkerEndpoint, config: WorkerConfig
    ) -> ForgivingLoader:
        self._worker = config.index
        self._samples = ForgivingLoader(endpoint, config.index, config.options.max_bad_samples > 0)
        return self._samples

    def queue(self, tasks: TaskQueue, results: ResultQueue, is_stream: bool) -> "Replay":
        return Replay(tasks, results, self._samples, self._resumption, self._worker, is_stream)


class Replay:
    """Stands in for both queues."""

    def __init__(
        self,
        tasks: TaskQueue,
        results: ResultQueue,
        samples: ForgivingLoader,
        resumption: Resumption,
        worker: int,
        is_stream: bool,
    ) -> None:
        self._tasks, self._results, self._samples = tasks, results, samples
        self._resumption, self._worker, self._is_stream = resumption, worker, is_stream
        self._states = random_states.RandomStates()
        self._counters: StreamCounters | None = None
        self._fingerprint = 0  # Of this epoch's batches, if they are a stream.
        # The tasks that a predecessor has answered. We load them again, and send nothing.
        self._answered: Iterator[Any] | None = None
        self._is_replaying = False
        self._notices = collections.deque([resumption.spares, resumption.bad])

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self._answered is None:
            self._answered = self._resume()
        if self._is_replaying:
            if self._results.is_stopped():
                return None
            if (task := next(self._answered, None)) is not None:
                return task
            self._is_replaying = False
            self._check_replay()
        while True:
            task = self._notices.pop() if self._notices else self._tasks.get(block, timeout)
            if isinstance(task, Spares):
                self._samples.spares = task.indices
            elif isinstance(task, BadIndices):
                for key in task.keys:
                    self._samples.bad.setdefault(key)
            else:
                self._samples.is_suspect = MessageShape.task_id(task) in self._resumption.suspects
                return task

    def _resume(self) -> Iterator[Any]:
        """The worker loop has seeded the generators and called worker_init_fn by now."""
        resumption = self._resumption
        if self._is_stream and (worker := get_worker_info()):
            self._counters = StreamCounters(worker.dataset)
        if resumption.states:
            random_states.restore(resumption.states)
            lost = self._counters.restore(resumption.states[-1]) if self._counters else []
            if lost and not resumption.fingerprint:
                self._give_up(
                    f"it had changed {lost[0]}, which its successor's stream may depend on",
                    "keep no count from one epoch to the next but in an attribute named epoch",
                )
        self._samples.states = self._save()
        self._is_replaying = bool(resumption.replay)
        return itertools.chain.from_iterable(itertools.starmap(itertools.repeat, resumption.replay))

    def _save(self) -> tuple[bytes, ...]:
        states = self._states.save()
        return (*states, self._counters.save()) if self._counters else states

    def _check_replay(self) -> None:
        if self._resumption.fingerprint not in (self._fingerprint, None):
            self._give_up(
                "its successor's stream does not begin with the batches that the worker had sent",
                "make the IterableDataset deterministic for a given worker seed",
            )

    def _give_up(self, why: str, cure: str) -> None:
        error = ShmLoaderError(
            f"worker {self._worker} died, and {why}. Going on could lose or repeat samples. "
            f"To use max_restarts, {cure}."
        )
        self._results.put((error, None))

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        label, data = item[0], self._results.own_error(item[1])
        samples = self._samples
        if type(label) is not int:
            self._fingerprint = 0
            self._resumption.suspects.clear()  # Task ids begin again with each epoch.
        elif self._is_stream and not isinstance(data, ExceptionWrapper):
            self._fingerprint = fingerprint(data, self._fingerprint)
        samples.states = self._save()
        findings, samples.findings = samples.findings, []
        if self._is_replaying:
            return
        unfilled = isinstance(data, ExceptionWrapper) and data.exc_type is NoStandIn
        found = pickle.dumps(Findings(findings, unfilled)) if findings else None
        report = Report(self._resumption.generation, samples.states, self._fingerprint, found)
        self._results.put((label, (None if unfilled else data, self._worker, tuple(report))))

    def close(self) -> None:
        """There is no feeder thread to end."""

    cancel_join_thread = close
