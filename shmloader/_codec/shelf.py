"""Gets a dataset to workers that do not fork.

Its tensors and large arrays are written once to a segment that every worker maps copy-on-write.
That takes one descriptor however many there are, and behaves as a fork does.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from shmloader import _core
from shmloader._codec.pickler import TensorPickler, as_bytes, reduce_as_bytes
from shmloader._errors import SegmentError
from shmloader._host.backing import create_segment
from shmloader._host.memory import host_memory

_ALIGNMENT = 64
_LEAST_STEP = 1 << 20
_LARGE_ARRAY = 1 << 16


class Shelf:
    """An append-only segment. It may be pickled only while a process is being started."""

    def __init__(self) -> None:
        self._segment: _core.Segment | None = None
        self._committed = 0
        self._used = 0
        # By id. Each entry holds its source, so that the id cannot be reused.
        self._placed: dict[int, tuple[object, _Placed]] = {}
        self.refusal = ""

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


class _Placed:
    def __init__(self, segment: _core.Segment | None, offset: int, size: int) -> None:
        self._arguments = segment, offset, size

    def __reduce__(self) -> tuple[Any, ...]:
        return _slice, self._arguments


def _slice(memory: mmap.mmap, offset: int, size: int) -> memoryview:
    return memoryview(memory)[offset : offset + size]


def _map(inherited: Any) -> mmap.mmap:
    fd = inherited.detach()
    try:
        return mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)
    finally:
        os.close(fd)


def _storage_over(memory: Any) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


class _DatasetPickler(TensorPickler):
    def __init__(self, file: io.BytesIO, shelf: Shelf) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._shelf = shelf

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _core.Segment:
            return _map, (DupFd(value.fileno()),)
        return super().reducer_override(value)

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        # Not .numpy(), after which the trainer could never resize this storage.
        data = np.from_dlpack(as_bytes(storage)).data
        return _storage_over, (self._shelf.place(storage, data),)

    def reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if array.nbytes < _LARGE_ARRAY:
            return array.__reduce__()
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
