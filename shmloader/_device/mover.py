"""Moves the batches of one iterator to a device.

As batch n is delivered, the copy of batch n + 1 is started, and a thread stages batch n + 2. That
thread never calls the device, as such a call would break a graph capture.
"""

import collections
import os
import threading
import weakref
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
        # An event on the consumer's stream, from the last delivery of this epoch.
        self._last_step: Any = None

    def next_batch(self, step: Callable[[], Any], upcoming: Callable[[], list[Any]] = list) -> Any:
        """`step()` gives the next batch, and `upcoming()` the later ones that have arrived."""
        if self._device is None:
            device, self._runtime = runtime.open_device(self._name)
            self._device = device
        if postponed := _postponed.get(threading.get_ident()):
            for mover in postponed.copy():
                mover.end_epoch()
                postponed.remove(mover)
        if not self._in_hand:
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
        with on.guard():
            consumer = on.consumer()
            self._keep_pace(on, consumer)
            self._reap(on)
            transfer = self._ahead.pop(id(batch), None) or Transfer(batch, device, on, None)
            if transfer.event is None:
                self._start(transfer, consumer)
            moved = transfer.finish(consumer)
            self._look_ahead(upcoming(), device, on, consumer)
        return moved

    def _keep_pace(self, on: runtime.Runtime, consumer: Any) -> None:
        """Get no more than one step ahead of the device, which keeps it to three batches.

        A batch's memory is free again only when the steps that use it have run.
        """
        last = _last_steps.pop(on, None) if self._last_step is None else self._last_step
        self._last_step = on.record(consumer)
        if last is not None:
            on.wait(last)

    def _start(self, transfer: Transfer, consumer: Any) -> None:
        self._under_way.append(entry := [None, transfer.pinned])
        transfer.start(consumer)
        entry[0] = transfer.event

    def _look_ahead(
        self, upcoming: list[Any], device: torch.device, on: runtime.Runtime, consumer: Any
    ) -> None:
        ahead = self._ahead
        for key in ahead.keys() - map(id, upcoming):
            del ahead[key]
        try:
            # The first is started before the second is staged, whose thread would take the GIL.
            for position, batch in enumerate(upcoming[:2]):
                if (transfer := ahead.get(id(batch))) is None:
                    self._helper = self._helper or ThreadPoolExecutor(1, "shmloader_stage")
                    transfer = ahead[id(batch)] = Transfer(batch, device, on, self._helper)
                if position == 0 and transfer.is_staged and not self._any_is_started():
                    self._start(transfer, consumer)
        except Exception:
            return  # The error, as for a full device, comes again in that batch's turn.

    def _any_is_started(self) -> bool:
        return any(transfer.event is not None for transfer in self._ahead.values())

    def _reap(self, on: runtime.Runtime) -> None:
        while self._under_way:
            entry = self._under_way[0]
            entry[0] = entry[0] or on.record()
            if not on.query(entry[0]):
                break
            self._under_way.popleft()

    def _drain(self) -> None:
        """Let every copy run, and then give up all memory that we hold for copies."""
        if self._runtime and self._under_way:
            with self._runtime.guard():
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
            if self._runtime and self._last_step is not None:
                # The next epoch waits for it, so that its workers start while the device runs.
                _last_steps[self._runtime], self._last_step = self._last_step, None


_of_the_parent: list[Mover] = []
# Each device's `_last_step` of the epoch that ended last, until any iterator begins one.
_last_steps: weakref.WeakKeyDictionary[runtime.Runtime, Any] = weakref.WeakKeyDictionary()
_postponed: dict[int, list[Mover]] = {}  # By thread, until that thread takes any batch.
