"""Finds what is in a global value, by pickling it to nowhere."""

import functools
import hashlib
import pickle
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from shmloader._codec.pickler import reduce_as_bytes
from shmloader._codec.tensor_parts import as_bytes
from shmloader._compat import cloud, mp
from shmloader._dataset.naming import is_found_by_name

CachedFunction = type(functools.cache(len))
CODE = (type, FunctionType, CachedFunction, ModuleType)


class Contents(pickle.Pickler):
    """Call `dump` once. That raises if the value cannot be pickled."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self._hash.update), 4)
        self.code: list[Any] = []  # Its classes, functions and modules, which are not entered.
        self.storages: list[torch.UntypedStorage] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._is_comparable = True

    def objects(self) -> dict[int, Any]:
        """All that it holds, by id."""
        return {key: part for key, (_, part) in self.memo.copy().items()}

    def digest(self) -> bytes | None:
        """Equal in any process for equal values. None if no other object could stand in for it."""
        if not self._is_comparable:
            return None
        digest = self._hash.copy()
        for array in self._arrays:
            digest.update(reduce_as_bytes(array)[1][0])
        for storage in self.storages:
            digest.update(np.from_dlpack(as_bytes(storage)).data)
        return digest.digest()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is int:
            return NotImplemented
        if issubclass(kind, CODE):
            self.code.append(value)
            return int, self._name_of(value)
        if kind is MethodType:
            return int, (value.__self__, value.__func__)
        if kind is np.ndarray and not value.dtype.hasobject:
            self._arrays.append(value)
            return int, (value.shape, value.dtype)
        if _is_private_tensor(value):
            self.storages.append(value.untyped_storage())
            layout = value.shape, value.stride(), value.storage_offset(), str(value.dtype)
            return int, (kind, layout, value.requires_grad, vars(value))
        if (
            issubclass(kind, (np.memmap, torch.Tensor))
            or kind.__module__.startswith("multiprocessing.")
            or (kind in mp.REDUCERS and kind is not functools.partial)
        ):
            self._is_comparable = False  # It may be a handle to something that processes share.
            return int, ()
        return cloud.reduce_part(value)

    def _name_of(self, code: Any) -> tuple[str, ...]:
        if isinstance(code, ModuleType):
            return (code.__name__,)
        self._is_comparable &= is_found_by_name(code)
        return (f"{code.__module__}.{code.__qualname__}".replace("__mp_main__", "__main__"),)


def _is_private_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_shared())
    )
