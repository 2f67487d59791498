"""A dataset's pickle. Its leaves, the storages and large arrays, are left out and numbered."""

import functools
import io
import pickle
import sys
from typing import IO, Any

import numpy as np
import torch

from shmloader._codec.pickler import TensorPickler, reduce_as_bytes
from shmloader._codec.tensor_parts import as_bytes
from shmloader._compat import mp
from shmloader._compat import storages as torch_storages
from shmloader._dataset.definitions import DefinitionReducer
from shmloader._dataset.earlier import Earlier
from shmloader._dataset.files import Call
from shmloader._dataset.mapped_arrays import MappedArrays
from shmloader._dataset.naming import Question
from shmloader._dataset.spool import Spool
from shmloader._generators import GLOBAL, global_generator


class DatasetPickle:
    """Holds the only reference to any leaf that was made just for this pickle.

    With `is_seeded`, a global generator stays the global one, as under fork. Stock copies it.
    """

    def __init__(
        self, value: Any, earlier: dict[int, Earlier] | None = None, is_seeded: bool = False
    ) -> None:
        self.earlier = {key: it for key, it in (earlier or {}).items() if it.has_changed()}
        self.skeleton = io.BytesIO()
        self.leaves: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        pickler = _Pickler(self)
        for name, generator in GLOBAL.items() if is_seeded else ():
            pickler.definitions.globals.stand_ins[id(generator)] = Call(global_generator, name)
        pickler.dump(value)
        # Pickling the globals that a function uses may bring more functions.
        while assignments := pickler.definitions.globals.take():
            pickler.dump(assignments)
        pickler.dump([])
        pickler.dump(pickler.definitions.names.copy())
        self.untried_names = pickler.definitions.untried
        self.storages_of_globals = pickler.definitions.globals.storages

    def leaves_kept_elsewhere(self) -> dict[int, Any]:
        """By number, the leaves that would outlive this pickle. Drops tensors that would not."""
        self.tensors[:] = _referenced_elsewhere(self.tensors).values()
        referenced = _referenced_elsewhere(self.leaves)
        return {n: leaf for n, leaf in enumerate(self.leaves) if n in referenced or _in_use(leaf)}

    def write(self, shared: dict[int, Any]) -> tuple[Spool, object]:
        """Move all but the `shared` leaves into a spool. Returns it, and the owner of its files."""
        self.tensors.clear()
        # The worker reads a table of the leaves, then the bytes of each leaf, then the skeleton.
        spool, table = Spool(), []
        spool.prepend(self.skeleton.getbuffer())
        self.skeleton = io.BytesIO()
        while self.leaves:
            leaf, number = self.leaves.pop(), len(self.leaves)
            table.append(shared[number] if number in shared else _write_leaf(leaf, spool))
        spool.prepend(memoryview(mp.dumps(table[::-1])))
        return spool, (spool, table)


class SpooledDataset:
    """The worker's end of `DatasetPickle.write`."""

    def __init__(self, spool: io.BufferedReader, question: Question | None) -> None:
        self._spool, self.question = spool, question

    def load(self) -> Any:
        with self._spool as spool:
            leaves = [leaf(spool) if callable(leaf) else leaf for leaf in pickle.load(spool)]
            unpickler = _Unpickler(spool, leaves)
            value = unpickler.load()
            while assignments := unpickler.load():
                for assignment in assignments:
                    assignment.apply()
            vars(sys.modules["__main__"]).update(unpickler.load())
            return value


def _in_use(leaf: object) -> bool:
    if not isinstance(leaf, torch.UntypedStorage):
        return False
    return torch_storages.tensor_count(leaf) > 0 or leaf.is_shared()


def _referenced_elsewhere(values: list[Any]) -> dict[int, Any]:
    # Reference counts differ between versions of Python, so compare with a new object's count.
    values.append(object())
    *counts, alone = map(sys.getrefcount, values)
    values.pop()
    return {number: values[number] for number, count in enumerate(counts) if count > alone}


def _write_leaf(leaf: Any, spool: Spool) -> functools.partial[Any]:
    """Write the leaf's bytes. Returns a function that reads the leaf back in the worker."""
    if isinstance(leaf, torch.UntypedStorage):
        # Through DLPack, because after .numpy() this storage could never be resized.
        spool.prepend(np.from_dlpack(as_bytes(leaf)).data)
        return functools.partial(_read_storage, leaf.nbytes())
    rebuild, (flat, *layout) = reduce_as_bytes(leaf)
    spool.prepend(flat.data)
    return functools.partial(_read_array, leaf.nbytes, rebuild, layout)


def _read_storage(size: int, spool: io.BufferedReader) -> torch.UntypedStorage:
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    spool.readinto(memory.numpy().data)
    return memory.untyped_storage()


def _read_array(size: int, rebuild: Any, layout: list[Any], spool: io.BufferedReader) -> Any:
    memory = np.empty(size, np.uint8)
    spool.readinto(memory.data)
    return rebuild(memory, *layout)


def _leaf(number: int) -> Any:
    """A name for the pickle to call. `_Unpickler` replaces it with a look-up of the leaf."""
    raise pickle.UnpicklingError("a dataset's pickle cannot be loaded without its leaves")


class _Pickler(TensorPickler):
    def __init__(self, into: DatasetPickle) -> None:
        super().__init__(into.skeleton, pickle.DEFAULT_PROTOCOL)
        self._into = into
        self.definitions, self._mapped = DefinitionReducer(), MappedArrays()

    def reducer_override(self, value: Any) -> Any:
        if stand_in := self.definitions.globals.stand_ins.get(id(value)):
            return stand_in.__reduce__()
        if earlier := self._into.earlier.get(id(value)):
            return earlier.reduce()
        if issubclass(type(value), torch.Tensor):
            self._into.tensors.append(value)
        if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
            # Resolving these bits would make a copy, which later writes do not reach.
            if value.is_conj():
                return torch.conj, (value.conj(),)
            if value.is_neg():
                return torch_storages.without_sign_bit, (torch_storages.without_sign_bit(value),)
        is_view = type(value) in (np.ndarray, np.memmap) and value.base is not None
        if is_view and (reduced := self._mapped.reduce(value)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        return self.definitions.reduce(value) if reduced is NotImplemented else reduced

    def stays_shared(self, storage: torch.UntypedStorage) -> bool:
        return False  # As a leaf, a shared storage stays open until the worker has started.

    def reduce_storage(self, leaf: Any) -> Any:
        self._into.leaves.append(leaf)
        return _leaf, (len(self._into.leaves) - 1,)

    reduce_array = reduce_storage


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: IO[bytes], leaves: list[Any]) -> None:
        super().__init__(skeleton)
        self._leaves = leaves

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._leaves.__getitem__ if found is _leaf else found
