"""The base of our picklers: multiprocessing's reducers, corrected where torch's lose a value."""

import operator
import pickle
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, UntypedStorage  # By name, as each batch and each task looks them up.

from shmloader import _core
from shmloader._codec.tensor_parts import with_grad
from shmloader._compat import mp
from shmloader._compat.collate import collate_walk, current_collate_walk
from shmloader._compat.tensors import TORCHS_REDUCERS, is_live_shared, with_plain_base


def reducers_are_usual() -> bool:
    """False if the program has registered a way of its own to pickle tensors or arrays."""
    reducers = mp.REDUCERS
    return (
        reducers.get(Tensor) is TORCHS_REDUCERS[Tensor]
        and reducers.get(UntypedStorage) is TORCHS_REDUCERS[UntypedStorage]
        and ndarray not in reducers
        and ndarray not in mp.COPYREG_REDUCERS
    )


def _programs_reducer(kind: type) -> Any:
    reducer = mp.REDUCERS.get(kind) or mp.COPYREG_REDUCERS.get(kind)
    return None if reducer is TORCHS_REDUCERS.get(kind) else reducer


def reduce_as(value: object) -> tuple[Any, tuple[Any, ...]]:
    """Reduce an object to `value`. Unpickling runs no Python code, so Ctrl-C cannot land there."""
    return operator.getitem, ([value], 0)


def _array_over(memory: Any, shape: tuple[int, ...], dtype: Any, fortran: bool) -> Any:
    return np.ndarray(shape, dtype, memory, order="F" if fortran else "C")


def reduce_as_bytes(array: np.ndarray[Any, Any]) -> tuple[Any, tuple[Any, ...]]:
    """Reduce an array without objects. Its bytes, as a flat uint8 array, are the first argument."""
    fortran = np.isfortran(array)
    flat = array.ravel("F" if fortran else "C").view(np.uint8)
    return _array_over, (flat, array.shape, array.dtype, fortran)


class TensorPickler(pickle.Pickler):
    """Subclasses say how storages and arrays travel. A private storage must never reach torch's
    own reducer, which would move the storage to a shared file and pass that file's descriptor."""

    def reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """A dense CPU tensor with no gradient and no lazy conjugation."""
        return mp.REDUCERS[torch.Tensor](tensor)

    def reduce_storage(self, storage: torch.UntypedStorage, /) -> Any:
        """A CPU storage for which `stays_shared` is False."""
        raise NotImplementedError

    def reduce_array(self, array: np.ndarray[Any, Any], /) -> Any:
        """A large, exact ndarray with no Python objects in it."""
        raise NotImplementedError

    def reduce_bare_leaf(self, leaf: object) -> Any:
        """Any capsule. Our fetcher's collate puts a tensor's bytes in one."""
        return NotImplemented

    def stays_shared(self, storage: torch.UntypedStorage) -> bool:
        return is_live_shared(storage)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if reducer := _programs_reducer(kind):
            return reducer(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._reduce_any_tensor(value)
        if kind is np.ndarray:
            dtype = value.dtype
            if value.nbytes >= _core.INLINE_BYTES and dtype.isnative and not dtype.hasobject:
                return self.reduce_array(value)
            # As on stock, this takes the bytes now. The array arrives writable, in native order.
            return value.__reduce__()
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            if value.nbytes() == 0:
                return torch.UntypedStorage, ()
            if not self.stays_shared(value):
                return self.reduce_storage(value)
        if kind is _core.BareLeaf:
            return self.reduce_bare_leaf(value)
        if value is collate_walk:
            # In a worker, this function's name leads to our replacement, so pickle would refuse it.
            return current_collate_walk, ()
        if reducer := mp.REDUCERS.get(kind):
            return reducer(value)
        if issubclass(kind, torch.Tensor):
            return with_plain_base(value.__reduce_ex__(4), value.dtype, with_grad)
        return NotImplemented

    def _reduce_any_tensor(self, tensor: torch.Tensor) -> Any:
        dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        if not dense or not tensor.is_leaf:
            # torch refuses a tensor with a history, and pickles a sparse or nested one's parts.
            return mp.REDUCERS[type(tensor)](tensor)
        if type(tensor) is torch.nn.Parameter:
            return torch.nn.Parameter, (tensor.detach(), tensor.requires_grad)
        if tensor.requires_grad:
            return with_grad, (tensor.detach(), True)
        if tensor.is_conj() or tensor.is_neg():
            return reduce_as(tensor.resolve_conj().resolve_neg())
        if tensor.is_quantized:
            return tensor.__reduce_ex__(4)
        return self.reduce_tensor(tensor)
