"""Encodes the objects that the native encoder declines, with pickle and in the same format."""

import functools
import pickle
from multiprocessing.connection import Listener
from types import FunctionType
from typing import Any

import numpy as np
import torch

from shmloader import _core
from shmloader._codec.pickler import TensorPickler, reduce_as, reduce_as_bytes, reducers_are_usual
from shmloader._codec.reducers import UserCode, user_code_in_pickling
from shmloader._codec.tensor_parts import as_bytes

# Pickled out of band, this is one NEXT_BUFFER opcode, for which the decoder supplies a leaf.
_PLACEHOLDER = pickle.PickleBuffer(bytearray(1))
_LEAF_TYPES = {torch.Tensor, np.ndarray, _core.BareLeaf}
_DECIDED_BY_VALUE = {torch.UntypedStorage, FunctionType, *_LEAF_TYPES}


def _in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _PLACEHOLDER


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


@functools.cache
def _can_pass_descriptors() -> bool:
    try:
        Listener().close()
    except OSError:
        return False
    return True


class _BatchPickler(TensorPickler):
    def __init__(self, encoder: _core.BatchEncoder) -> None:
        super().__init__(encoder, 5, buffer_callback=_in_band)
        self._encoder = encoder
        self._add_leaf = encoder.add_leaf
        self._reducers_are_usual = reducers_are_usual()
        # As on stock, an array must arrive with the bytes that it had when pickle reached it. The
        # user's code could change those bytes, so arrays are copied before any such code runs.
        self._copies_arrays_at_once = False
        self._left_to_pickle: set[type] = set()  # A batch may have thousands of one class.

    def reducer_override(self, value: Any) -> Any:
        if (kind := type(value)) in self._left_to_pickle:
            return NotImplemented
        if kind in _LEAF_TYPES and self._reducers_are_usual:
            return super().reducer_override(value)
        if (code := user_code_in_pickling(kind)) is not UserCode.NONE:
            self._encoder.copy_arrays()
            self._copies_arrays_at_once |= code is UserCode.AT_ANY_TIME
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and code is UserCode.NONE and kind not in _DECIDED_BY_VALUE:
            self._left_to_pickle.add(kind)
        return reduced

    def stays_shared(self, storage: torch.UntypedStorage) -> bool:
        # torch shares a storage through a socket. Where sockets are denied, send a copy.
        return super().stays_shared(storage) and _can_pass_descriptors()

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if self._add_leaf(tensor):
            return reduce_as(_PLACEHOLDER)
        if self.stays_shared(tensor.untyped_storage()):
            return super().reduce_tensor(tensor)
        if self._add_leaf(tensor.clone()):
            return reduce_as(_PLACEHOLDER)
        raise TypeError(f"cannot send a tensor of {tensor.dtype}")

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        return _storage_of, (as_bytes(storage),)

    def reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        if not self._add_leaf(array):
            return reduce_as_bytes(array)
        if self._copies_arrays_at_once:
            self._encoder.copy_arrays()
        return reduce_as(_PLACEHOLDER)

    def reduce_bare_leaf(self, leaf: object) -> Any:
        return reduce_as(_PLACEHOLDER) if self._add_leaf(leaf) else NotImplemented


def encode(value: object, encoder: _core.BatchEncoder | None = None) -> _core.BatchEncoder:
    encoder = encoder or _core.BatchEncoder()
    _BatchPickler(encoder).dump(value)
    encoder.locate()  # Raises now if a tensor has lost its memory.
    return encoder
