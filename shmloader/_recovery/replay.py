"""The queues of a worker that can be replaced.

Each result goes with a report, from which the trainer can start a successor at that very point.
"""

import collections
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from shmloader import _core
from shmloader._compat.messages import EndOfIterable, ExceptionWrapper, MessageShape
from shmloader._errors import ShmLoaderError
from shmloader._pool.supervisor import Echo
from shmloader._recovery.fingerprint import fingerprint
from shmloader._recovery.messages import BadIndices, Findings, Report, Resumption, Spares
from shmloader._recovery.samples import ForgivingLoader, NoStandIn
from shmloader._recovery.stream_state import SavedStream, StreamState
from shmloader._worker.config import WorkerConfig
from shmloader._worker.queues import ResultQueue, TaskQueue


class WorkerRecovery:
    """Goes to a worker as it starts. See `Recovers` in `_worker/main.py`."""

    def __init__(self, resumption: Resumption, is_persistent: bool) -> None:
        self._resumption, self._is_persistent = resumption, is_persistent

    def sample_loader(
        self, endpoint: _core.WorkerEndpoint, config: WorkerConfig
    ) -> ForgivingLoader:
        self._worker = config.index
        self._samples = ForgivingLoader(endpoint, config)
        return self._samples

    def queue(self, tasks: TaskQueue, results: ResultQueue, is_stream: bool) -> "Replay":
        return Replay(
            tasks,
            results,
            self._samples,
            self._resumption,
            self._worker,
            is_stream,
            self._is_persistent,
        )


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
        is_persistent: bool,
    ) -> None:
        self._tasks, self._results, self._samples = tasks, results, samples
        self._resumption, self._worker, self._is_stream = resumption, worker, is_stream
        self._keeps_stream = is_stream and is_persistent
        self._stream: StreamState | None = None
        self._stream_at_end: SavedStream | None = None  # Nothing changes until the next start.
        self._fingerprint = 0  # Of this epoch's batches, if they are a stream.
        # The tasks that a predecessor has answered. We load them again, and send nothing.
        self._answered: Iterator[Any] | None = None
        self._is_replaying = self._is_rehearsing = False
        self._notices = collections.deque([resumption.bad, resumption.spares])

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self._answered is None:
            self._answered = self._resume()
        if self._is_replaying:
            if self._results.is_stopped():
                return None
            if (task := next(self._answered, None)) is not None:
                return task
            self._is_replaying = False
            self._end_replay()
        while True:
            task = self._notices.pop() if self._notices else self._tasks.get(block, timeout)
            if isinstance(task, Spares):
                self._samples.spares, self._samples.fatal = task.indices, set()
            elif isinstance(task, BadIndices):
                self._samples.fatal.update(task.keys)
            elif self._begin(MessageShape.task_id(task)):
                return task

    def _begin(self, task_id: int | None) -> bool:
        """Returns False for a task that the worker loop is not to see."""
        resumption, samples = self._resumption, self._samples
        if task_id is not None and task_id in resumption.rehearsals:
            if samples.dataset is None:
                return False  # worker_init_fn has raised, and its error must go to a real task.
            self._is_rehearsing = True
            samples.begin_rehearsal(resumption.rehearsals.pop(task_id))
        elif self._is_rehearsing:
            self._is_rehearsing = False
            samples.resume(resumption.states_after_replay)
        samples.is_suspect = task_id in resumption.suspects
        return True

    def _resume(self) -> Iterator[Any]:
        """The worker loop has seeded the generators and called worker_init_fn by now."""
        resumption, samples = self._resumption, self._samples
        if self._keeps_stream:
            self._stream = StreamState(samples.dataset, samples.collate)
            lost = self._stream.restore(resumption.stream) if resumption.stream else []
            if lost and not resumption.fingerprint:  # Otherwise the replay shows if it matters.
                self._give_up(
                    f"it may have changed {lost[0]}, which cannot be restored",
                    "keep a stream's state from one epoch to the next in small attributes that "
                    "can be pickled, or leave persistent_workers off",
                )
        samples.resume(resumption.states)
        self._is_replaying = bool(resumption.replay)
        return itertools.chain.from_iterable(itertools.starmap(itertools.repeat, resumption.replay))

    def _end_replay(self) -> None:
        if states := self._resumption.states_after_replay:
            self._samples.resume(states)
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
        states = samples.end_task(is_start=type(label) is not int)
        findings, samples.findings = samples.findings, []
        if self._is_rehearsing:
            self._results.put((Echo(), None))  # So that `timeout` is for one batch at a time.
        if self._is_replaying or self._is_rehearsing:
            return
        unfilled = isinstance(data, ExceptionWrapper) and data.exc_type is NoStandIn
        found = pickle.dumps(Findings(findings, unfilled)) if findings else None
        stream = self._saved_stream(is_start=type(label) is not int, data=data)
        generation = self._resumption.generation
        report = Report(generation, states, self._fingerprint, found, stream)
        self._results.put((label, (None if unfilled else data, self._worker, tuple(report))))

    def _saved_stream(self, is_start: bool, data: Any) -> SavedStream | None:
        at_last_end, self._stream_at_end = self._stream_at_end, None
        if self._stream and is_start:
            return at_last_end or self._stream.save()
        if self._stream and isinstance(data, EndOfIterable):
            self._stream_at_end = self._stream.save()
        return self._stream_at_end

    def close(self) -> None:
        """There is no feeder thread to end."""

    cancel_join_thread = close
