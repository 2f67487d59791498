"""The two queues, as the worker loop sees them."""

import math
from dataclasses import replace
from typing import Any

from shmloader import _core
from shmloader._codec.encode import encode
from shmloader._codec.encode_errors import unsendable
from shmloader._codec.pickler import reducers_are_usual
from shmloader._compat.messages import ExceptionWrapper, MessageShape
from shmloader._errors import SegmentError
from shmloader._seeding.keys import Keys
from shmloader._worker.fetcher import Fetching
from shmloader._worker.pacing import Pacer
from shmloader._worker.samples import SampleLoader


class TaskQueue:
    def __init__(self, endpoint: _core.WorkerEndpoint, pacer: Pacer, samples: SampleLoader) -> None:
        self._endpoint, self._pacer, self._samples = endpoint, pacer, samples

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        self._pacer.wait((math.inf if timeout is None else timeout) if block else 0)
        return self._without_keys(self._endpoint.take_task())

    def _without_keys(self, task: Any) -> Any:
        if type(task) is not tuple or len(task) <= 2:
            return task
        if seeder := self._samples.seeder:  # There is none if worker_init_fn has raised.
            seeder.keys = Keys(*task[2:])
        return task[:2]


class ResultQueue:
    """With `reports`, each result comes as (data, worker, report), and the report must arrive."""

    def __init__(self, fetching: Fetching, shape: MessageShape, reports: bool) -> None:
        self._endpoint, self._index = fetching.endpoint, fetching.worker
        self.own_error, self.is_stopped = fetching.own_error, fetching.endpoint.stopped
        self._shape = replace(shape, with_state=True) if reports else shape
        self._reports = reports

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if reducers_are_usual() and self._endpoint.send_plain(item):
            return
        task_id = self._shape.task_id(item)
        if task_id is not None and isinstance(data := self._shape.content(item), ExceptionWrapper):
            item = self._shape.with_content(item, self.own_error(data))
        try:
            encoder = encode(item, self._endpoint.encoder())
            self._endpoint.send(item, encoder, task_id, self._shape.is_batch(item))
        except SegmentError:
            raise
        except Exception as cause:
            # The worker loop calls put() outside its `try`, so raising would end the worker.
            if task_id is None:
                raise unsendable("message", item, cause) from cause
            item = self._error_result(task_id, item, cause)
            self._endpoint.send(item, encode(item), task_id, False)

    def _error_result(self, task_id: int, item: Any, cause: Exception) -> Any:
        batch, report = self._shape.content(item), item[1][2] if self._reports else None
        if isinstance(batch, ExceptionWrapper):
            return self._shape.error_result(task_id, self._index, batch, state=report)
        error = unsendable("batch", batch, cause)
        error.__cause__ = cause
        where = f"in DataLoader worker process {self._index}"
        return self._shape.error_result(task_id, self._index, error, where, report)

    def close(self) -> None:
        """There is no feeder thread to end."""

    cancel_join_thread = close
