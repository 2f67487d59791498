"""A device that shows the faults which a real one shows only now and then.

It keeps raw addresses, and reads them as late as a real device may. Its memory is the CPU's.
"""

import contextlib
import ctypes
import gc
import os
import threading
import weakref
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from shmloader._device import runtime

UNWRITTEN = 0xEE
CONSUMER = "the consumer's stream"


@dataclass
class Event:
    copies: int  # It passes when so many have run.
    steps: int = 0  # And so many of the consumer's steps.


class FakeDevice:
    def __init__(self):
        self.faults, self.captures = [], False
        self._pinned = {}
        self.staged_bytes = self.splits = self.entries = 0
        self.copied = []  # The size of each transfer.
        self._guards, self._is_on_our_stream = 0, False
        self._queue, self._done = [], 0
        # Each step has the copies that it waits for, a function, and the memory that it holds.
        self._steps, self._steps_done, self._needed = [], 0, 0
        self._storages = []
        self._thread, self._pid = threading.current_thread(), os.getpid()

    def _called(self, on_our_stream=False):
        if (threading.current_thread(), os.getpid()) != (self._thread, self._pid):
            self.faults.append("a call from another thread or process")
        if self.captures:
            self.faults.append("a call during a graph capture")
        if not self._guards:
            self.faults.append("a call while another device may be current")
        if on_our_stream != self._is_on_our_stream:
            self.faults.append("a call on the wrong stream")

    def _allocate(self, model):
        tensor = torch.empty_like(model)
        tensor.untyped_storage().fill_(UNWRITTEN)
        self._storages.append((weakref.ref(tensor.untyped_storage()), model.nbytes))
        return tensor

    def device_bytes(self):
        return sum(size for storage, size in self._storages if storage())

    def holds(self, tensor):
        return any(storage() is tensor.untyped_storage() for storage, _ in self._storages)

    @contextlib.contextmanager
    def guard(self):
        self._guards += 1
        try:
            yield
        finally:
            self._guards -= 1

    def pinned(self, size):
        self._called()
        memory = np.empty(size, np.uint8)
        tensor = torch.from_numpy(memory[:])
        weakref.finalize(tensor.untyped_storage(), memory.fill, 0xDD)  # As if it were used again.
        self._pinned[memory.ctypes.data] = memory
        self.staged_bytes += size
        return tensor

    def is_capturing(self):
        return self.captures

    def _is_readable(self, address, size):
        if any(at <= address and address + size <= at + it.size for at, it in self._pinned.items()):
            return True
        self.faults.append("a copy is from memory that is not pinned")
        return False

    def consumer(self):
        self._called()
        return CONSUMER

    def on_our_stream(self, work, consumer):
        self._called()
        self.entries += 1
        self._is_on_our_stream = True
        try:
            return work()
        finally:
            self._is_on_our_stream = False

    def copy(self, source):
        self._called(on_our_stream=True)
        self.copied.append(size := source.nbytes)
        place, address = self._allocate(source), source.data_ptr()

        def read():
            if self._is_readable(address, size):
                ctypes.memmove(place.data_ptr(), address, size)

        self._queue.append(read)
        return place

    def split(self, joined, models):
        self._called(on_our_stream=True)
        self.splits += 1
        parts = list(map(self._allocate, models))
        runs = joined.split([model.numel() for model in models])

        def write():
            for part, run in zip(parts, runs, strict=True):
                ctypes.memmove(part.data_ptr(), run.data_ptr(), run.nbytes)

        self._queue.append(write)
        return parts

    def record(self, consumer=None):
        self._called()
        if consumer is CONSUMER:
            return Event(0, self._steps_done + len(self._steps))
        return Event(self._done + len(self._queue))

    def query(self, event):
        self._called()
        return self._done >= event.copies and self._steps_done >= event.steps

    def wait(self, event):
        self._called()
        while self._steps_done < event.steps:
            needed, step = self._steps.pop(0)
            self._steps_done += 1
            self._run_copies(needed)
            step()
        self._run_copies(event.copies)

    def _run_copies(self, count):
        while self._done < count:
            self._queue.pop(0)()
            self._done += 1

    def hand_over(self, event, tensors, consumer):
        self._called()
        self._needed = max(self._needed, event.copies)

    # What a test uses.

    def enqueue(self, step):
        """Work on the consumer's stream. It sees only the copies that were handed over before."""
        self._steps.append((self._needed, step))

    def synchronize(self):
        self.enqueue(lambda: None)
        with self.guard():
            self.wait(self.record(CONSUMER))


@contextlib.contextmanager
def fake_device():
    """Meanwhile `device=` means a new FakeDevice, whatever its name. It must see no fault."""
    fake = FakeDevice()
    with mock.patch.object(runtime, "open_device", lambda name: (torch.device(name), fake)):
        yield fake
    gc.collect()
    assert fake.faults == []
