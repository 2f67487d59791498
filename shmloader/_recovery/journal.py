"""What one worker has been asked and has answered: all that its successor needs."""

import collections
import contextlib
import copy
import threading
from typing import Any

from shmloader._attributes import reachable
from shmloader._compat.messages import MessageShape
from shmloader._loader.queues import TaskQueue
from shmloader._pool.worker_handle import WorkerHandle
from shmloader._worker.config import Resumption

_task_id = MessageShape.task_id


def _snapshot(indices: Any) -> Any:
    """A sampler may change what it has yielded."""
    if type(indices) is list and {*map(type, indices)} <= {int, str, type(None)}:
        return indices.copy()
    # deepcopy would copy all of the tensor that a tensor views.
    with contextlib.suppress(Exception):  # Sending it then fails too, with a better error.
        parts = reachable(indices).values()
        tensors = {id(it): it.clone() for it in parts if hasattr(it, "untyped_storage")}
        return copy.deepcopy(indices, tensors)
    return indices


class Journal:
    """Stands in for the worker's task queue. The pin thread may call `accept`.

    A *message* is a task, or the one other thing that gets an answer: the start of an epoch.
    """

    def __init__(self, handle: WorkerHandle, is_stream: bool) -> None:
        self._queue, self._is_stream = TaskQueue(handle), is_stream
        self._lock = threading.RLock()
        self._generation = 0  # How many predecessors the present worker has had.
        self._unanswered: collections.deque[Any] = collections.deque()
        self.held: list[Any] | None = None  # If a list, it takes the tasks in place of the worker.
        self._states: tuple[bytes, ...] = ()  # The random states, as of the last answer.
        # A stream is replayed from the start of its epoch.
        self._states_at_start: tuple[bytes, ...] = ()
        self._answered: list[tuple[Any, int]] = []  # Messages, each with its number of repeats.
        self._fingerprint = 0
        self._stream_has_ended = False

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if (task_id := _task_id(item)) is not None:
            item = task_id, _snapshot(item[1])
            if self.held is not None:
                return self.held.append(item)
        if item is not None:
            with self._lock:
                if task_id is not None and self._stream_has_ended:
                    return None  # The worker would not answer it.
                self._unanswered.append(item)
        try:
            return self._queue.put(item)
        except Exception:
            self._unanswered.pop()
            raise

    def notify(self, notice: object) -> None:
        """Send something that gets no answer."""
        self._queue.put(notice)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._queue.get()

    def close(self) -> None:
        self._queue.close()

    def qsize(self) -> int:
        return self._queue.qsize()

    @property
    def has_work(self) -> bool:
        return bool(self._unanswered)

    def accept(self, task_id: int | None, ends_stream: bool, report: Any) -> bool:
        """Note an answer. False if its worker has been replaced, so that it will come again."""
        with self._lock:
            if report and report[0] != self._generation:
                return False
            # Answers come in order, but an exception in the trainer may have lost some.
            while self._unanswered:
                message = self._unanswered.popleft()
                if self._is_stream:
                    self._note_answered(message)
                if _task_id(message) == task_id:
                    break
            if report:
                _, self._states, self._fingerprint, _ = report
            if ends_stream:
                self._stream_has_ended = True
                while self._unanswered and _task_id(self._unanswered[0]) is not None:
                    self._unanswered.popleft()
            return True

    def _note_answered(self, message: Any) -> None:
        if _task_id(message) is None:
            self._states_at_start, self._answered = self._states, [(message, 1)]
            self._stream_has_ended = False
        elif self._answered and _task_id(self._answered[-1][0]) is not None:
            # The tasks of a stream differ only in their ids.
            self._answered[-1] = message, self._answered[-1][1] + 1
        else:
            self._answered.append((message, 1))

    def resumption(self) -> Resumption:
        """For a successor. From now on, what its predecessors have sent is not accepted."""
        with self._lock:
            self._generation += 1
            between_epochs = bool(self._unanswered) and _task_id(self._unanswered[0]) is None
            if not self._is_stream or between_epochs:
                return Resumption(self._generation, self._states)
            is_abandoned = None in map(_task_id, self._unanswered)
            fingerprint = None if is_abandoned else self._fingerprint
            return Resumption(
                self._generation, self._states_at_start, self._answered.copy(), fingerprint
            )

    def attach(self, successor: WorkerHandle) -> None:
        self._queue = TaskQueue(successor)
        for message in self._unanswered.copy():
            self._queue.put(message)
