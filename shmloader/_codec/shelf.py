"""Gets a dataset to workers that do not fork.

Its tensors and large arrays are written once to a segment that every worker maps copy-on-write.
That takes one descriptor however many there are, and a worker's writes stay its own.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from shmloader import _core, _torch_private
from shmloader._codec.pickler import TensorPickler, as_bytes, reduce_as_bytes
from shmloader._errors import SegmentError
from shmloader._host.backing import create_segment
from shmloader._host.memory import host_memory

_ALIGNMENT = 64
_LEAST_STEP = 1 << 20

# In a worker: the descriptor and the mapping of its dataset's shelf.
_dataset_shelf: tuple[int, mmap.mmap] | None = None


class Shelf:
    """An append-only segment. It may be pickled only while a process is being started."""

    def __init__(self, workers: int = 1) -> None:
        self._segment: _core.Segment | None = None
        self._committed = 0
        self._used = 0
        # By id. Each entry holds its source, so that the id cannot be reused.
        self._placed: dict[int, tuple[object, _Placed]] = {}
        self._watched: list[tuple[torch.Tensor, int]] = []
        self.refusal = ""

    def watch(self, tensor: torch.Tensor) -> None:
        if not tensor.is_inference():
            self._watched.append((tensor, _torch_private.version(tensor)))

    def workers_started(self, persistent: bool) -> None:
        """Let go of all that only a start needs."""
        if not persistent:
            self._segment, self._placed, self._watched = None, {}, []

    def refresh(self) -> Changes | None:
        """Write again the tensors that were changed in place, such as a dataset's epoch counter.

        Stock moves them to shared memory, so that persistent workers see such changes.
        """
        changed = {}
        for at, (tensor, version) in enumerate(self._watched):
            if (now := _torch_private.version(tensor)) != version:
                self._watched[at] = tensor, now
                storage = tensor.untyped_storage()
                changed[id(storage)] = storage
        ranges = []
        for key, storage in changed.items():
            _, placed = self._placed.get(key, (None, None))
            if placed and placed.size == storage.nbytes():
                self._write(placed.offset, _contents(storage))
                ranges.append((placed.offset, placed.offset + placed.size))
        return Changes(ranges) if ranges else None

    def place(self, source: object, data: memoryview) -> _Placed | bytearray:
        """Returns what unpickles as a writable buffer of `data`: a copy, if there is no room."""
        if id(source) not in self._placed:
            offset = -(-self._used // _ALIGNMENT) * _ALIGNMENT
            try:
                self._write(offset, data)
            except (SegmentError, OSError) as error:
                self.refusal = str(error)
                return bytearray(data)
            self._used = offset + len(data)
            self._placed[id(source)] = source, _Placed(self._segment, offset, len(data))
        return self._placed[id(source)][1]

    def _write(self, offset: int, data: memoryview) -> None:
        if (end := offset + len(data)) > self._committed:
            size = max(end, self._committed + _LEAST_STEP)
            if refusal := host_memory().refusal(size - self._committed):
                raise SegmentError(refusal)
            if self._segment is None:
                self._segment, _ = create_segment(size)
            else:
                self._segment.commit(size)
            self._committed = size
        assert self._segment is not None
        while data:
            written = os.pwrite(self._segment.fileno(), data, offset)
            data, offset = data[written:], offset + written


@dataclass
class Changes:
    """What the trainer wrote again. A worker that has written to a page no longer shares it."""

    ranges: list[tuple[int, int]]

    def apply(self) -> None:
        if _dataset_shelf is None:
            return
        fd, memory = _dataset_shelf
        for start, end in self.ranges:
            end = min(end, len(memory))
            for at in range(start, end, _LEAST_STEP):
                fresh = os.pread(fd, min(_LEAST_STEP, end - at), at)
                if memory[at : at + len(fresh)] != fresh:
                    memory[at : at + len(fresh)] = fresh


@dataclass
class _Placed:
    segment: _core.Segment | None
    offset: int
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _slice, (self.segment, self.offset, self.size)


def _contents(storage: torch.UntypedStorage) -> memoryview:
    # Not .numpy(), after which the trainer could never resize this storage.
    return np.from_dlpack(as_bytes(storage)).data


def _slice(memory: mmap.mmap, offset: int, size: int) -> memoryview:
    return memoryview(memory)[offset : offset + size]


def _map(inherited: Any, holds_dataset: bool) -> mmap.mmap:
    global _dataset_shelf
    fd = inherited.detach()
    memory = mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)
    if holds_dataset:
        os.set_inheritable(fd, False)
        _dataset_shelf = fd, memory
    else:
        os.close(fd)
    return memory


def _storage_over(memory: Any) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


class _DatasetPickler(TensorPickler):
    def __init__(self, file: io.BytesIO, shelf: Shelf) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._shelf = shelf

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _core.Segment:
            return _map, (DupFd(value.fileno()), value is self._shelf._segment)
        return super().reducer_override(value)

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        self._shelf.watch(tensor)
        return super().reduce_tensor(tensor)

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        return _storage_over, (self._shelf.place(storage, _contents(storage)),)

    def reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        rebuild, (flat, *rest) = reduce_as_bytes(array)
        return rebuild, (self._shelf.place(array, flat.data), *rest)


class Shelved:
    """`value`, on its way to a new process, where `load()` gives it back.

    The pickle goes on a shelf too. Sent down multiprocessing's pipe, a long one would block the
    trainer until the worker had imported torch, and for ever if the worker died first.
    """

    def __init__(self, value: Any, shelf: Shelf) -> None:
        self._value = value
        self._shelf = shelf
        self._own_shelf = Shelf()

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = io.BytesIO()
        _DatasetPickler(pickled, self._shelf).dump(self._value)
        outer = io.BytesIO()
        _DatasetPickler(outer, self._shelf).dump(self._own_shelf.place(None, pickled.getbuffer()))
        return _Pickled, (outer.getvalue(),)

    def load(self) -> Any:
        """After a fork, the value is simply there."""
        return self._value


class _Pickled:
    def __init__(self, outer: bytes) -> None:
        self._outer = outer

    def load(self) -> Any:
        return pickle.loads(pickle.loads(self._outer))
