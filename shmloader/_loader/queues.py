"""The queues and the event, as the loader's iterator sees them."""

import collections
import itertools
import queue
import signal
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from shmloader import _core
from shmloader._codec.encode import encode
from shmloader._codec.encode_errors import unsendable
from shmloader._codec.pickler import reducers_are_usual
from shmloader._compat.messages import MessageShape
from shmloader._errors import SerializationError, ShmLoaderError
from shmloader._pool.pool import WorkerPool
from shmloader._pool.worker_handle import WorkerHandle

_serials = itertools.count()


class _TrainerOnly:
    def __reduce__(self) -> NoReturn:
        raise TypeError("a ring queue or event reaches a worker only as an argument of its Process")


class RingQueue(_TrainerOnly):
    """A queue with no job yet. Giving it to a worker makes it a task queue or the result queue."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.is_bound = False
        self.adapter: Any = None  # The IteratorAdapter, if this is a result queue.

    def bind(self, role: Any) -> None:
        self.is_bound = True
        # Shadowing the methods saves a call on every batch.
        vars(self).update(put=role.put, get=role.get, close=role.close, qsize=role.qsize)

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        raise ShmLoaderError("this ring queue has not been given to a DataLoader worker")

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        raise queue.Empty

    def close(self) -> None:
        """There is no feeder thread to end."""

    cancel_join_thread = join_thread = close

    def qsize(self) -> int:
        return 0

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
        self.handles: list[WorkerHandle] = []
        self._set = False

    def set(self) -> None:
        self._set = True
        for handle in self.handles:
            handle.stop()

    def is_set(self) -> bool:
        return self._set


class TaskQueue:
    def __init__(self, handle: WorkerHandle) -> None:
        self._handle = handle
        self.close = handle.close

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Send a task. This never blocks."""
        if item is None:
            self._handle.finish()
        elif not (reducers_are_usual() and self._handle.endpoint.send_plain(item)):
            try:
                encoder = encode(item)
            except Exception as error:
                indices = item[1] if type(item) is tuple and len(item) == 2 else item
                raise unsendable("indices", indices, error) from error
            self._handle.endpoint.send(encoder)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        raise ShmLoaderError("only its worker can read a task queue")

    def qsize(self) -> int:
        return self._handle.endpoint.status().tasks_waiting


class ResultQueue:
    """The results of all of a pool's workers.

    With pin_memory, torch's pin thread calls `get`, and any error but Empty would end that thread.
    So `get` leaves the pool's failures to the supervisor, if there is one.
    """

    def __init__(self, pool: WorkerPool, shape: MessageShape, supervised: bool) -> None:
        self._pool = pool
        self._shape = shape
        self._supervised = supervised
        # If set, it turns what a worker sends into the result, or into None to drop it.
        self.unwrap: Callable[[Any], Any] | None = None
        self._own_items: collections.deque[Any] = collections.deque()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """The trainer puts items of its own here, to wake the pin thread."""
        self._own_items.append(item)
        self._pool.inbox.interrupt()

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._own_items:
            try:
                item = self._pool.receive(timeout if block else 0)
            except _core.DecodeError as error:
                item = self._undecodable(*error.args, cause=error.__cause__)
            if item is not None and self.unwrap:
                item = self.unwrap(item)
            if item is not None:
                return item
        if self._own_items:
            return self._own_items.popleft()
        if self._pool.is_shut_down:
            raise SystemExit  # Ends a pin thread that an interrupted iterator lost track of.
        if not self._supervised:
            self._pool.check()
        raise queue.Empty

    def close(self) -> None:
        """Each worker's handle closes when that worker is gone."""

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
