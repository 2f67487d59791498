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
from typing import Any

from shmloader._errors import ShmLoaderError, announce, warn
from shmloader._loader.queues import ResultQueue
from shmloader._pool.fork_hangs import ForkHangs
from shmloader._pool.pool import WorkerPool
from shmloader._stats.stopwatch import Stopwatch

_CHECK_SECONDS = 0.2
_OVERSLEEP_SECONDS = 0.1


class _Echo:
    """We put one on the result queue. When it comes back, no result is left in the pin thread."""


class Supervisor:
    """`check` raises if the workers can no longer answer. It is called several times a second."""

    def __init__(
        self,
        pool: WorkerPool,
        results: ResultQueue,
        stopwatch: Stopwatch,
        timeout: float,
        stall_warning: float | None,
        check: Callable[[], None],
        replaces_workers: bool,
    ) -> None:
        self.source: Any = None  # The queue to read: `results`, or the pin thread's output.
        self.between_epochs = False
        self._pool, self._results, self._check_workers = pool, results, check
        self._stopwatch = stopwatch
        self._timeout, self._stall_warning = timeout, stall_warning
        # A death that ends the job can wait a little. A successor should not.
        self._interval = _CHECK_SECONDS / (4 if replaces_workers else 1)
        self._first_sleep = min(filter(None, (self._interval, timeout, stall_warning)))
        # Results that were looked at early, or that an exception kept us from returning.
        self._held: collections.deque[Any] = collections.deque()
        self._stall_warned = False
        self._fork_hangs = ForkHangs()
        self._next_check = 0.0

    def set_between_epochs(self, between: bool) -> None:
        self.between_epochs = between
        self._stall_warned &= between

    def discard_results(self) -> None:
        self._held.clear()
        while self._wait(perf_counter()) is not None:
            pass

    def next_result(self) -> Any:
        began = perf_counter()
        if began >= self._next_check:
            self._check()
        item = self._held.popleft() if self._held else self._wait(began)
        if item is None:
            raise ShmLoaderError(
                "the next batch will never come: an exception, such as KeyboardInterrupt, broke "
                "into an earlier next() while the iterator held it. Start a new epoch."
            )
        if self._pool.inbox.end_wait():
            self._held.appendleft(item)  # In case warnings are errors.
            self._warn_of_shortage()
            self._held.popleft()
        self._stopwatch.note_wait(began, perf_counter())
        return item

    def arrived(self) -> list[Any]:
        """The results that `next_result` can give without a wait."""
        with contextlib.suppress(queue.Empty):
            while not self._pool.is_shut_down:
                if type((item := self.source.get(False, 0))[0]) is not _Echo:
                    self._held.append(item)
        return list(self._held)

    def _wait(self, began: float) -> Any:
        """The next item, or None if the workers have nothing more to give."""
        seconds, echo = self._first_sleep, None
        waited, woke, cpu = 0.0, began, math.inf
        while True:
            try:
                self._pool.inbox.begin_wait()
                item = self.source.get(True, seconds)
            except queue.Empty:
                self._check()
                # If the sleep lasted far longer than we asked, and no other thread was at work, the
                # job was suspended. That time does not count towards the timeout.
                slept_from, woke = woke, perf_counter()
                cpu_before, cpu = cpu, process_time()
                worked = max(cpu - cpu_before, 0.0)
                waited += min(woke - slept_from, seconds + worked + _OVERSLEEP_SECONDS)
                seconds = self._watch_clock(waited)
                if echo is None and not self._pool.busy_workers():
                    self._results.put((echo := _Echo(), None))
                continue
            if type(item[0]) is not _Echo:
                return item
            if item[0] is echo:
                if not self._pool.busy_workers():
                    return None
                echo = None  # A worker has been replaced meanwhile.

    def _check(self) -> None:
        self._check_workers()
        self._next_check = perf_counter() + self._interval
        self._stopwatch.collect()
        if not self._stopwatch.is_starting:
            self._stopwatch.worker_cores = self._pool.worker_cores() or self._stopwatch.worker_cores
        counters = self._pool.counters[-1]
        if not counters.warned_of_growth and (growth := self._pool.describe_growth()):
            counters.warned_of_growth = True
            warn(growth)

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

    def _warn_of_shortage(self) -> None:
        counters = self._pool.counters[-1]  # The loader's, so that it warns once in all its epochs.
        for handle in self._pool.handles:
            if not counters.warned_of_shortage and (reason := handle.endpoint.shortage()):
                counters.warned_of_shortage = True
                warn(
                    f"worker {handle.index} {reason}. Raise that limit, or lower "
                    "num_workers, prefetch_factor or the batch size."
                )
