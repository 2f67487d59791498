"""The queues and the event, as the loader's iterator sees them."""

from __future__ import annotations

import collections
import itertools
import queue
import signal
import traceback
from dataclasses import replace
from typing import Any, NoReturn, Protocol

from shmloader import _core
from shmloader._codec.tasks import send_task
from shmloader._compat.messages import MessageShape
from shmloader._errors import SerializationError, ShmLoaderError
from shmloader._loader.tasks import TaskTable
from shmloader._pool.pool import WorkerPool
from shmloader._pool.sending import send
from shmloader._pool.task import Task
from shmloader._recovery.policy import Recovery
from shmloader._start.process import RingProcess
from shmloader._start.worker_handle import WorkerHandle

_serials = itertools.count()


class AddsWorkers(Protocol):
    pool: WorkerPool

    def add_worker(self, call: Any) -> tuple[RingProcess, TaskQueue]: ...


class _TrainerOnly:
    def __reduce__(self) -> NoReturn:
        raise TypeError("a ring queue or event reaches a worker only as an argument of its Process")


class RingQueue(_TrainerOnly):
    """A queue with no job yet. Giving it to a worker makes it a task queue or the result queue."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.role: TaskQueue | ResultQueue | None = None
        self.owner: AddsWorkers | None = None  # Only the result queue has one.

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if self.role is None:
            raise ShmLoaderError("this ring queue has not been given to a DataLoader worker")
        self.role.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if isinstance(self.role, TaskQueue):
            raise ShmLoaderError("only its worker can read a task queue")
        if self.role is None:
            raise queue.Empty
        return self.role.get(block, timeout)

    def close(self) -> None:
        if isinstance(self.role, TaskQueue):
            self.role.handle.close()

    def join_thread(self) -> None:
        """There is no feeder thread."""

    cancel_join_thread = join_thread

    def qsize(self) -> int:
        return self.role.qsize() if self.role else 0

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return False

    def put_nowait(self, item: Any) -> None:
        self.put(item, False)

    def get_nowait(self) -> Any:
        return self.get(False)


class RingEvent(_TrainerOnly):
    """Setting it tells the workers to stop."""

    def __init__(self) -> None:
        self.pool: WorkerPool | None = None
        self._set = False

    def set(self) -> None:
        self._set = True
        for handle in self.pool.handles if self.pool else ():
            handle.stop()

    def is_set(self) -> bool:
        return self._set


class TaskQueue:
    """That of one worker, and then of its successors."""

    def __init__(
        self, pool: WorkerPool, worker: int, table: TaskTable | None, recovery: Recovery | None
    ) -> None:
        self._pool, self._worker, self._table, self._recovery = pool, worker, table, recovery

    @property
    def handle(self) -> WorkerHandle:
        return self._pool.processes[self._worker].handle

    def put(self, item: Any) -> None:
        """This never blocks."""
        if item is None:
            self.handle.finish()
        elif self._table is None:
            send_task(self.handle.endpoint, item)
        else:
            self._table.add(task := Task(MessageShape.task_id(item), self._worker, item))
            if self._recovery:
                self._recovery.send(task)
            else:
                send(self._pool, task)

    def qsize(self) -> int:
        return self.handle.endpoint.status().tasks_waiting


class ResultQueue:
    """The results of all of a pool's workers.

    With pin_memory, torch's pin thread calls `get`, and any error but Empty would end that thread.
    So `get` leaves the pool's failures to the supervisor, if there is one.
    """

    def __init__(
        self, pool: WorkerPool, shape: MessageShape, recovery: Recovery | None, supervised: bool
    ) -> None:
        self._pool, self._recovery, self._supervised = pool, recovery, supervised
        # A worker that can be replaced sends a report with each result.
        self._shape = replace(shape, with_state=True) if recovery else shape
        self._own_items: collections.deque[Any] = collections.deque()

    def put(self, item: Any) -> None:
        """The trainer puts items of its own here, to wake the pin thread."""
        self._own_items.append(item)
        self._pool.inbox.interrupt()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._own_items:
            try:
                item = self._pool.receive(timeout if block else 0)
            except _core.DecodeError as error:
                item = self._undecodable(*error.args, cause=error.__cause__)
            if item is not None and self._recovery:
                item = self._recovery.unwrap(item)
            if item is not None:
                return item
        if self._own_items:
            return self._own_items.popleft()
        if self._pool.is_shut_down:
            raise SystemExit  # Ends a pin thread that an interrupted iterator lost track of.
        if not self._supervised:
            self._pool.check()
        raise queue.Empty

    def qsize(self) -> int:
        return sum(handle.endpoint.status().results_waiting for handle in self._pool.handles)

    def _undecodable(self, index: int, task_id: int, *, cause: BaseException | None) -> Any:
        if cause and _came_from_a_signal_handler(cause):
            raise cause from None
        error = SerializationError(
            f"cannot rebuild {'a batch' if task_id >= 0 else 'a message'} from worker {index} "
            f"in the trainer: {type(cause).__name__}: {cause}"
        )
        if task_id < 0:
            self._pool.fail(error)
            return None
        error.__cause__ = cause
        return self._shape.error_result(task_id, index, error, "in the trainer process")


def _came_from_a_signal_handler(error: BaseException) -> bool:
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
