"""Moves the batches of one iterator to a device.

As batch n is delivered, the copy of batch n + 1 is started, and a thread stages batch n + 2. That
thread never calls the device, as such a call would break a graph capture.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from shmloader._device import runtime
from shmloader._device.transfer import Transfer, move_now


class Mover:
    def __init__(self, name: str) -> None:
        self._name = name
        self._pid = os.getpid()
        self._device: torch.device | None = None
        self._runtime: runtime.Runtime | None = None
        self._helper: ThreadPoolExecutor | None = None
        self._in_hand: list[Any] = []  # The batch that torch has given, until we deliver it.
        self._ahead: dict[int, Transfer] = {}  # By the id of a batch.
        # Each has an event, or None if its start broke off, and what must live until then.
        self._under_way: collections.deque[list[Any]] = collections.deque()
        self._steps: collections.deque[Any] = collections.deque(maxlen=2)

    def next_batch(self, step: Callable[[], Any], upcoming: Callable[[], list[Any]] = list) -> Any:
        """`step()` gives the next batch, and `upcoming()` the later ones that have arrived."""
        if self._device is None:
            device, self._runtime = runtime.open_device(self._name)
            self._device = device
        postponed = _postponed.get(threading.get_ident(), [])
        for mover in postponed.copy():
            mover.end_epoch()
            postponed.remove(mover)
        if not self._in_hand:
            self._reap()
            try:
                self._in_hand.append(step())
            except StopIteration:
                self.end_epoch()
                raise
        try:
            batch = self._move(self._in_hand[0], self._device, upcoming)
        except Exception:
            self._in_hand.clear()  # After Ctrl-C, on the other hand, the next call delivers it.
            raise
        self._in_hand.clear()
        return batch

    def _move(self, batch: Any, device: torch.device, upcoming: Callable[[], list[Any]]) -> Any:
        if (on := self._runtime) is None:
            return move_now(batch, device)
        # A batch's memory is free again only when the steps that use it have run. So do not get
        # more than one step ahead of the device, which keeps it to three batches.
        self._steps.append(on.record_consumer())
        if len(self._steps) > 1:
            on.wait(self._steps[0])
        transfer = self._ahead.pop(id(batch), None) or Transfer(batch, on, None)
        if transfer.event is None:
            self._start(transfer)
        moved = transfer.finish(device)
        self._look_ahead(on, upcoming())
        return moved

    def _start(self, transfer: Transfer) -> None:
        self._under_way.append(entry := [None, transfer.pinned])
        transfer.start()
        entry[0] = transfer.event

    def _look_ahead(self, on: runtime.Runtime, upcoming: list[Any]) -> None:
        waiting = set(map(id, upcoming))
        self._ahead = {key: it for key, it in self._ahead.items() if key in waiting}
        # Such an error, as for a full device, comes again in that batch's turn.
        with contextlib.suppress(RuntimeError):
            for batch in upcoming[:2]:
                if id(batch) not in self._ahead:
                    self._helper = self._helper or ThreadPoolExecutor(1, "shmloader_stage")
                    self._ahead[id(batch)] = Transfer(batch, on, self._helper)
            none_is_started = all(it.event is None for it in self._ahead.values())
            if upcoming and none_is_started and self._ahead[id(upcoming[0])].is_staged:
                self._start(self._ahead[id(upcoming[0])])

    def _reap(self) -> None:
        while self._runtime and self._under_way:
            entry = self._under_way[0]
            entry[0] = entry[0] or self._runtime.record()
            if not self._runtime.query(entry[0]):
                break
            self._under_way.popleft()

    def _drain(self) -> None:
        """Let every copy run, and then give up all memory that we hold for copies."""
        if self._runtime and self._under_way:
            self._runtime.wait(self._runtime.record())
        self._under_way.clear()
        if self._helper:
            self._helper.shutdown()
        self._helper, self._ahead = None, {}

    def end_epoch(self) -> None:
        """Call this also when the iterator is reset or dropped."""
        if self._pid != os.getpid():
            _of_the_parent.append(self)  # Freeing pinned memory would call the device.
        elif self._runtime and self._runtime.is_capturing():
            # The garbage collector may drop an iterator at any time.
            _postponed.setdefault(threading.get_ident(), []).append(self)
        else:
            self._drain()
            self._in_hand.clear()
            self._steps.clear()


_of_the_parent: list[Mover] = []
_postponed: dict[int, list[Mover]] = {}  # By thread, until that thread takes any batch.
