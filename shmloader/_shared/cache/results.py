"""A function's result to and from bytes.

A packed result is a pickle, its *head*, and then the elements of each array and tensor. Unpacking
makes each of those anew, and has a `Fill` copy the next elements straight into it.
"""

import ctypes
import io
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shmloader._shared.lone_tensor import reduce_lone_tensor

Fill = Callable[[memoryview], None]

# Pickled out of band, this is one opcode, for which `unpack` supplies its `Fill`.
_FILL = pickle.PickleBuffer(bytearray(1))
_AnyBytes = ctypes.c_char * (1 << 62)


def pack(result: object) -> list[memoryview]:
    """The head and then the elements, which may still be the result's own memory."""
    head = io.BytesIO()
    pickler = _Pickler(head, 5, buffer_callback=_is_in_band)
    pickler.elements = []
    pickler.dump(result)
    return [memoryview(head.getvalue()), *pickler.elements]


def unpack(head: bytes | memoryview, fill: Fill) -> Any:
    return pickle.loads(head, buffers=itertools.repeat(fill))


def unpack_parts(parts: list[memoryview]) -> Any:
    elements = iter(parts[1:])

    def fill(into: memoryview) -> None:
        into[:] = next(elements)

    return unpack(parts[0], fill)


def _is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _FILL


class _Pickler(pickle.Pickler):
    elements: list[memoryview]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return self._reduce_array(value)
        if issubclass(kind, torch.Tensor):
            return reduce_lone_tensor(value, self._reduce_tensor)
        if (pillow := sys.modules.get("PIL.Image")) and issubclass(kind, pillow.Image):
            return _reduce_image(value)
        return NotImplemented

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if not array.nbytes:
            return np.empty, (array.shape, array.dtype)
        # The axes keep their order in memory, as a sum's rounding can depend on it.
        axes = None
        if not array.flags.c_contiguous:
            order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
            array, axes = np.ascontiguousarray(array.transpose(order)), order.argsort().tolist()
        self.elements.append(_bytes_of(array))
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        return _array, (_FILL, array.shape, dtype, axes)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.clone()  # It has no gaps, and keeps the order of the axes.
        # Through DLPack, because after .numpy() the tensor could never be resized.
        flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
        self.elements.append(np.from_dlpack(flat).data)
        return _tensor, (_FILL, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _bytes_of(dense: np.ndarray[Any, Any]) -> memoryview:
    return dense.reshape(-1).view(np.uint8).data


def _array(fill: Fill, shape: tuple[int, ...], dtype: Any, axes: list[int] | None) -> Any:
    array = np.empty(shape, dtype)
    fill(_bytes_of(array))
    return array if axes is None else array.transpose(axes)


def _tensor(fill: Fill, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    # .numpy() would stop it from being resized, and older NumPy makes a DLPack export read-only.
    fill(memoryview(_AnyBytes.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes])
    return tensor


def _reduce_image(image: Any) -> Any:
    """Pillow's own pickle drops a palette's alpha."""
    if image.mode not in ("P", "PA"):
        return NotImplemented
    make, arguments, state = image.__reduce_ex__(5)[:3]
    if image.palette is None or image.palette.mode != "RGBA":
        return make, arguments, state
    return make, arguments, (state, image.getpalette("RGBA")), None, None, _set_image


def _set_image(image: Any, state_and_palette: tuple[Any, list[int]]) -> None:
    image.__setstate__(state_and_palette[0])
    image.putpalette(state_and_palette[1], "RGBA")
