"""What the pin thread hands to the trainer."""

import collections
import queue
import threading
from typing import Any


class PinnedResults:
    """Receives everything that the pin thread has put, or will put, on `source`.

    The standard queues are not safe with signals. KeyboardInterrupt can leave Queue's lock held for
    good, and a handler that outlasts SimpleQueue's timeout makes that queue wait for ever.
    """

    def __init__(self, source: queue.Queue[Any]) -> None:
        # A lock used as a wake-up: `_put` releases it and `get` acquires it. `get` rechecks the
        # deque, so a spurious wake-up is harmless.
        self._wake_up = threading.Lock()
        with source.mutex:
            self._items = collections.deque(source.queue)
            source.queue.clear()
            vars(source).update(
                _put=self._put, _qsize=self._items.__len__, _get=self._items.popleft
            )

    def _put(self, item: Any) -> None:
        """Runs under the source's mutex, so nothing else releases the lock meanwhile."""
        self._items.append(item)
        if self._wake_up.locked():
            self._wake_up.release()

    def get(self, block: bool, timeout: float) -> Any:
        while not self._items:
            if not self._wake_up.acquire(timeout=timeout if block else 0):
                raise queue.Empty
        return self._items.popleft()
