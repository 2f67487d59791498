"""A device that shows the faults which a real one shows only now and then.

It keeps raw addresses, and reads them as late as a real device may. Its memory is the CPU's.
"""

import ctypes
import os
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import torch

UNWRITTEN = 0xEE


@dataclass
class Event:
    copies: int  # It passes when so many have run.
    steps: int = 0  # And so many of the consumer's steps.


class FakeDevice:
    def __init__(self):
        self.faults, self.captures = [], False
        self._pinned = {}
        self.staged_bytes = self.transfers = 0
        self._queue, self._done = [], 0
        # Each step has the copies that it waits for, a function, and the memory that it holds.
        self._steps, self._steps_done, self._needed = [], 0, 0
        self._storages = []
        self._thread, self._pid = threading.current_thread(), os.getpid()

    def _called(self):
        if (threading.current_thread(), os.getpid()) != (self._thread, self._pid):
            self.faults.append("a call from another thread or process")
        if self.captures:
            self.faults.append("a call during a graph capture")

    def _allocate(self, size):
        tensor = torch.full((size,), UNWRITTEN, dtype=torch.uint8)
        self._storages.append((weakref.ref(tensor.untyped_storage()), size))
        return tensor

    def device_bytes(self):
        return sum(size for storage, size in self._storages if storage())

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

    def copy(self, source):
        self._called()
        self.transfers += 1
        joined, address, size = self._allocate(len(source)), source.data_ptr(), len(source)

        def read():
            if self._is_readable(address, size):
                ctypes.memmove(joined.data_ptr(), address, size)

        self._queue.append(read)
        return joined

    def split(self, joined, sizes):
        self._called()
        parts = list(map(self._allocate, sizes))
        self._queue.append(lambda: list(map(torch.Tensor.copy_, parts, joined.split(sizes))))
        return parts

    def record(self):
        self._called()
        return Event(self._done + len(self._queue))

    def record_consumer(self):
        self._called()
        return Event(0, self._steps_done + len(self._steps))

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

    def hand_over(self, event, tensors):
        self._called()
        self._needed = max(self._needed, event.copies)

    # What a test uses.

    def enqueue(self, step):
        """Work on the consumer's stream. It sees only the copies that were handed over before."""
        self._steps.append((self._needed, step))

    def synchronize(self):
        self.enqueue(lambda: None)
        self.wait(self.record_consumer())
