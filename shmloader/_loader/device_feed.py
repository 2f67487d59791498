"""Shows a Mover the batches that have arrived and that the iterator has not yet delivered.

Looking at them does not move the iterator, and so neither its sampler nor any state that it saves.
"""

import functools
from collections.abc import Callable
from typing import Any

from shmloader._compat.messages import MessageShape
from shmloader._device.mover import Mover
from shmloader._errors import warn
from shmloader._pool.pool import WorkerPool
from shmloader._pool.supervisor import Supervisor


class DeviceFeed:
    def __init__(
        self,
        device: str,
        pool: WorkerPool,
        supervisor: Supervisor,
        shape: MessageShape,
        in_order: bool,
    ) -> None:
        self._pool = pool
        self._arrivals = _Arrivals(supervisor, shape, in_order)
        warn_once = functools.partial(_warn_once, pool.counters[-1])
        self._mover = Mover(device, self._arrivals.upcoming, pool.arena, warn_once)

    def around(self, step: Any, wait: Any, reset: Any) -> tuple[Any, Any, Any]:
        """Wrap the iterator's step, its wait for a result and its start of an epoch."""

        def reset_all(*args: Any, **kwargs: Any) -> None:
            self._mover.end_epoch()
            reset(*args, **kwargs)
            self._arrivals.clear()

        step = functools.partial(self._arrivals.next_batch, step)
        wait = functools.partial(self._arrivals.next_result, wait)
        return functools.partial(self._mover.next_batch, step), wait, reset_all

    def shut_down(self) -> None:
        try:
            self._mover.end_epoch()
        finally:
            self._arrivals.close()
            self._pool.shut_down()


def _warn_once(counters: Any, message: str) -> None:
    if not counters.warned_of_staging:
        counters.warned_of_staging = True
        warn(message)


class _Arrivals:
    def __init__(self, supervisor: Supervisor, shape: MessageShape, in_order: bool) -> None:
        self._arrived: Callable[[], list[Any]] = supervisor.arrived
        self._shape, self._in_order = shape, in_order
        self._given: dict[int, Any] = {}  # To the iterator, by task id.
        self.clear = self._given.clear

    def next_result(self, wait: Callable[[], Any]) -> Any:
        item = wait()
        if self._shape.is_batch(item):
            self._given[item[0]] = self._shape.content(item)
        return item

    def next_batch(self, step: Callable[[], Any]) -> Any:
        batch = step()
        # Any before it were passed over for an error.
        for task_id in self._in_turn(self._given):
            if self._given.pop(task_id) is batch:
                break
        return batch

    def upcoming(self) -> list[Any]:
        items = filter(self._shape.is_batch, self._arrived())
        batches = self._given | {item[0]: self._shape.content(item) for item in items}
        return [batches[task_id] for task_id in self._in_turn(batches)]

    def _in_turn(self, batches: dict[int, Any]) -> list[int]:
        return sorted(batches) if self._in_order else list(batches)

    def close(self) -> None:
        self._given.clear()
        self._arrived = list  # The supervisor holds batches too.
