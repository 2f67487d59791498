"""Copies samples from the worker that loaded them to the one that collates them.

A collate function must not be able to tell. So only exact built-in containers, plain values,
tensors and arrays can go. Those keep their strides and their alignment, and views that overlap
still do.

    | 8 bytes: the head's length | head: a pickle of `_Head` | the bytes of each region |
"""

import io
import pathlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from shmloader._codec.sample_errors import SampleError

_PICKLED = {type(None), bool, int, float, str, bytes, tuple, list, dict}
_VALUES = (complex, range, torch.Size, torch.dtype, pathlib.PosixPath, pathlib.WindowsPath)
_ALIGNMENT = 64
# A view may span so many times its own bytes. A column of a large table does not travel.
_MOST_SPREAD, _SMALL_BYTES = 4, 64 << 10


class CannotTravel(Exception):
    pass


class Withdrawn(Exception):
    """The trainer has taken the task back, so the piece may have been overwritten."""


class _Leaf(NamedTuple):
    """A tensor if `dtype` is torch's. Its strides then count elements, and otherwise bytes."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    region: int
    offset: int  # In bytes, from the region's start.
    is_writable: bool = True


class _Head(NamedTuple):
    skeleton: bytes
    objects: list[Any]  # What the skeleton's placeholders stand for: each a `_Leaf` or a value.
    regions: list[tuple[int, int, bool]]  # Size, misalignment, and whether one array owns it.


class Piece(NamedTuple):
    parts: list[Any]  # Buffers. They are valid while the samples live.
    seconds: float  # About what packing, copying and unpacking all of it takes.


def pack(samples: dict[int, Any]) -> Piece:
    """Raises if a sample might not arrive unchanged."""
    (packer := _Packer(file := io.BytesIO())).dump(samples)
    objects = packer.objects
    bounds = {number: _bounds(it) for number, it in enumerate(objects) if _is_leaf(it)}
    spans: list[list[Any]] = []
    for number in sorted(bounds, key=bounds.__getitem__):
        (low, high, address), leaf = bounds[number], objects[number]
        if spans and low < spans[-1][1] and low < high:
            spans[-1][1:] = max(spans[-1][1], high), False
        else:
            spans.append([low, high, type(leaf) is np.ndarray and leaf.flags.owndata])
        objects[number] = _describe(leaf, len(spans) - 1, address - spans[-1][0])
    regions = [(high - low, low % _ALIGNMENT, is_owned) for low, high, is_owned in spans]
    head = pickle.dumps(_Head(file.getvalue(), objects, regions), 5)
    parts = [len(head).to_bytes(8, "little"), head]
    parts += [_memory(low, high - low) for low, high, _ in spans]
    size = sum(region[0] for region in regions)
    return Piece(parts, 50e-6 + 25e-6 * len(bounds) + 10e-9 * len(head) + 0.5e-9 * size)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind in _PICKLED or _is_named_tuple(kind):
            return None
        if id(value) not in self._numbers:
            is_scalar = isinstance(value, (np.number, np.bool_, np.str_))
            is_value = kind in (*_VALUES, SampleError) or (kind is type and _is_named_tuple(value))
            if not (_is_leaf(value) or is_value or (is_scalar and kind is value.dtype.type)):
                raise CannotTravel(kind)
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._numbers[id(value)]


def _is_named_tuple(kind: type) -> bool:
    return kind.__bases__ == (tuple,) and hasattr(kind, "_fields") and not kind.__dictoffset__


def _is_leaf(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.hasobject and value.dtype.kind != "T"
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized)
        and not (value.is_conj() or value.is_neg() or vars(value))
        and not any(getattr(value, "names", ()))
        and value.data_ptr() % value.itemsize == 0
    )


def _bounds(leaf: Any) -> tuple[int, int, int]:
    """The addresses of its lowest byte, of the byte after its highest, and of its first element."""
    if type(leaf) is np.ndarray:
        address, strides = leaf.__array_interface__["data"][0], leaf.strides
    else:
        address, strides = leaf.data_ptr(), tuple(step * leaf.itemsize for step in leaf.stride())
    if not leaf.nbytes:
        return 0, 0, 0
    reaches = [stride * (length - 1) for stride, length in zip(strides, leaf.shape, strict=True)]
    low = address + sum(reach for reach in reaches if reach < 0)
    high = address + sum(reach for reach in reaches if reach > 0) + leaf.itemsize
    if high - low > _MOST_SPREAD * leaf.nbytes + _SMALL_BYTES:
        raise CannotTravel("a view that is mostly gaps")
    return low, high, address


def _describe(leaf: Any, region: int, offset: int) -> _Leaf:
    if type(leaf) is np.ndarray:
        return _Leaf(leaf.dtype, leaf.shape, leaf.strides, region, offset, leaf.flags.writeable)
    return _Leaf(leaf.dtype, tuple(leaf.shape), leaf.stride(), region, offset)


def _memory(address: int, size: int) -> Any:
    """A buffer over a tensor's bytes. `Tensor.numpy()` would keep its storage from growing."""
    return np.asarray(_Address(address, size)) if size else bytearray()


class _Address:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def unpack(read: Callable[[int, Any], bool], start: int) -> dict[int, Any]:
    """`read(offset, buffer)` fills the buffer, and returns whether those bytes were still whole."""
    at = start

    def take(into: Any) -> Any:
        nonlocal at
        if not read(at, into):
            raise Withdrawn
        at += len(into)
        return into

    head: _Head = pickle.loads(take(bytearray(int.from_bytes(take(bytearray(8)), "little"))))
    leaves = {number: it for number, it in enumerate(head.objects) if type(it) is _Leaf}
    owners = {leaf.region: leaf for leaf in leaves.values()}
    memory: list[Any] = []
    for number, (size, gap, is_owned) in enumerate(head.regions):
        if is_owned:
            leaf = owners[number]
            memory.append(np.ndarray(leaf.shape, leaf.dtype, strides=leaf.strides))
            take(_memory(memory[-1].__array_interface__["data"][0], size))
        else:
            memory.append(torch.empty(gap + size, dtype=torch.uint8, device="cpu"))
            take(_memory(memory[-1].data_ptr() + gap, size))
    for number, leaf in leaves.items():
        head.objects[number] = _rebuild(leaf, memory[leaf.region], head.regions[leaf.region][1])
    return _Unpacker(head).load()  # type: ignore[no-any-return]


def _rebuild(leaf: _Leaf, memory: Any, gap: int) -> Any:
    offset = gap + leaf.offset
    if isinstance(leaf.dtype, torch.dtype):
        tensor = torch.empty(0, dtype=leaf.dtype, device="cpu")
        first = offset // leaf.dtype.itemsize
        return tensor.set_(memory.untyped_storage(), first, leaf.shape, leaf.strides)
    if type(memory) is not np.ndarray:
        memory = np.ndarray(leaf.shape, leaf.dtype, memory.numpy(), offset, leaf.strides)
    memory.flags.writeable = leaf.is_writable
    return memory


class _Unpacker(pickle.Unpickler):
    def __init__(self, head: _Head) -> None:
        super().__init__(io.BytesIO(head.skeleton))
        self._objects = head.objects

    def persistent_load(self, number: int) -> Any:
        return self._objects[number]
