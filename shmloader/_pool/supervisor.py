"""The trainer's wait for a result, which replaces the iterator's own wait.

It runs on the thread that calls `next()`, whether or not a pin thread reads the rings. So this is
where deaths, stalls and timeouts are noticed, and its errors reach the training loop unwrapped.
"""

import collections
import contextlib
import math
import queue
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any, Protocol

from shmloader._errors import ShmLoaderError, announce
from shmloader._options import Options
from shmloader._pool.fork_hangs import ForkHangs
from shmloader._pool.pool import WorkerPool

_CHECK_SECONDS = 0.2
_OVERSLEEP_SECONDS = 0.1


class Source(Protocol):
    """The result queue, or the pin thread's output."""

    def get(self, block: bool, timeout: float) -> Any: ...


class Echo:
    """We put one on the result queue. When it comes back, no result is left in the pin thread.

    A worker sends one for work that has no result, which starts the wait's clock again.
    """


class Supervisor:
    """`put` puts an item on the result queue.

    Each `check` raises if the workers can no longer answer. It is called several times a second.
    """

    def __init__(
        self,
        pool: WorkerPool,
        source: Source,
        put: Callable[[Any], None],
        timeout: float,
        options: Options,
    ) -> None:
        self._pool, self._source, self._put = pool, source, put
        self._timeout, self._stall_warning = timeout, options.stall_warning
        # A death that ends the job can wait a little. A successor should not.
        self._interval = _CHECK_SECONDS / (4 if options.replaces_workers else 1)
        self._first_sleep = min(filter(None, (self._interval, timeout, options.stall_warning)))
        self._held: collections.deque[Any] = collections.deque()
        self._stall_warned = False
        self._fork_hangs = ForkHangs()
        self._next_check = 0.0

    def begin_epoch(self) -> None:
        self._stall_warned = False

    def discard_results(self, check: Callable[[], None]) -> None:
        self._held.clear()
        while self._wait(perf_counter(), check) is not None:
            pass

    def next_result(self, check: Callable[[], None]) -> Any:
        if (began := perf_counter()) >= self._next_check:
            self._run(check)
        item = self._held.popleft() if self._held else self._wait(began, check)
        if item is None:
            raise ShmLoaderError(
                "the next batch will never come: an exception, such as KeyboardInterrupt, broke "
                "into an earlier next() while the iterator held it. Start a new epoch."
            )
        return item

    def put_back(self, item: Any) -> None:
        """For a result that an exception has kept from the iterator."""
        self._held.appendleft(item)

    def arrived(self) -> list[Any]:
        """The results that `next_result` can give without a wait."""
        with contextlib.suppress(queue.Empty):
            while not self._pool.is_shut_down:
                if type((item := self._source.get(False, 0))[0]) is not Echo:
                    self._held.append(item)
        return list(self._held)

    def _wait(self, began: float, check: Callable[[], None]) -> Any:
        """The next item, or None if the workers have nothing more to give."""
        seconds, echo = self._first_sleep, None
        waited, woke, cpu = 0.0, began, math.inf
        while True:
            try:
                self._pool.inbox.begin_wait()
                item = self._source.get(True, seconds)
            except queue.Empty:
                self._run(check)
                # If the sleep lasted far longer than we asked, and no other thread was at work, the
                # job was suspended. That time does not count towards the timeout.
                slept_from, woke = woke, perf_counter()
                cpu_before, cpu = cpu, process_time()
                worked = max(cpu - cpu_before, 0.0)
                waited += min(woke - slept_from, seconds + worked + _OVERSLEEP_SECONDS)
                seconds = self._watch_clock(waited)
                if echo is None and not self._pool.has_work():
                    self._put((echo := Echo(), None))
                continue
            if type(item[0]) is not Echo:
                return item
            if item[0] is echo:
                if not self._pool.has_work():
                    return None
                echo = None  # A worker has been replaced meanwhile.
            else:
                waited, woke = 0.0, perf_counter()

    def _run(self, check: Callable[[], None]) -> None:
        check()
        self._next_check = perf_counter() + self._interval

    def _watch_clock(self, waited: float) -> float:
        """Act on the timeout and the stall warning. Returns how long the next sleep may be."""
        timeout, describe = self._timeout, self._pool.describe_busy_workers
        # Time that a worker spent waiting for memory does not count: stock would not have waited.
        waited -= max(handle.endpoint.status().delay_ms for handle in self._pool.handles) / 1000
        stall = None if self._stall_warned else self._stall_warning
        if timeout and waited >= timeout:
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds\n{describe()}")
        if stall and waited >= stall:
            self._stall_warned = True
            announce(
                f"no batch has come for {stall:g} seconds, and the loader is still waiting. "
                f"If that is normal here, raise stall_warning.\n{describe()}"
            )
        elif stall and (stuck := self._fork_hangs.find(self._pool.busy_workers(), waited)):
            self._stall_warned = True
            announce(f"{stuck}\n{describe()}")
        ahead = [limit - waited for limit in (timeout, stall) if limit and limit > waited]
        return min([self._interval, *ahead])
