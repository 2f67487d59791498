"""The private names of torch's storages that sharing a dataset needs."""

import contextlib
import ctypes
import gc
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from itertools import chain, starmap

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def can_swap() -> bool:
    return callable(getattr(torch.UntypedStorage, "_swap_data_ptr_", None))


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Swap two storages' memory and `resizable()`. Their tensors follow."""
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


def storage_of(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    """The storage, if it is alive. Python's weak references fail if only tensors hold it."""
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors lie over the storage, whether or not Python can reach them."""
    if hasattr(torch._C, "_storage_Use_Count") or torch.__version__ >= "2.6":
        return torch._C._storage_Use_Count(storage._cdata) - 1
    # Early builds without CUDA lack that function. In their StorageImpl, the count is the 32 bits
    # that follow the pointer to the virtual table.
    return ctypes.c_uint32.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value - 1


def without_sign_bit(tensor: torch.Tensor) -> torch.Tensor:
    """Flips the lazy negation of `conj().imag`, and keeps the memory."""
    return torch._neg_view(tensor)


def possibly_lent(
    storages: Iterable[torch.UntypedStorage], known: Iterable[torch.Tensor]
) -> set[int]:
    """The ids of the storages into whose memory a NumPy array may point.

    `numpy()` makes the storage non-resizable for good. It also gives the array a new tensor, which
    is not a view and which only the array refers to. So no array is left if every tensor over
    the storage is one of `known`, a view, the base of a view, or held by some other object.
    """
    suspects = {storage._cdata: storage for storage in storages if not storage.resizable()}
    harmless: dict[int, set[object]] = {key: set() for key in suspects}
    with torch._C.DisableTorchFunction():
        # Looking through every object takes a while, and the known tensors are usually enough.
        for tensors in (known, _all_views(), _held_by_objects(harmless)):
            if not suspects:
                break
            for key, holder in _holders(tensors):
                if key in harmless:
                    harmless[key].add(holder)
            suspects = {k: s for k, s in suspects.items() if tensor_count(s) > len(harmless[k])}
    return set(map(id, suspects.values()))


def possibly_exported(
    storages: Iterable[torch.UntypedStorage], known: Iterable[torch.Tensor]
) -> set[int]:
    """The ids of the storages into whose memory a DLPack export may point.

    An export leaves no mark on the storage. It only adds one to the use count of its tensor.
    """
    by_key = {storage._cdata: storage for storage in storages}
    users: dict[int, dict[int, torch.Tensor]] = {key: {} for key in by_key}
    with torch._C.DisableTorchFunction():
        _add_users(users, known if users else ())
        if any(tensor_count(by_key[key]) > len(found) for key, found in users.items()):
            _add_users(users, _all_tensors())
        return {id(s) for key, s in by_key.items() if _has_other_holders(s, users[key].values())}


def _add_users(users: dict[int, dict[int, torch.Tensor]], tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        for user in (tensor, tensor._base):
            # Some subclasses and layouts have no storage.
            with contextlib.suppress(RuntimeError):
                if user is not None and (key := user.untyped_storage()._cdata) in users:
                    users[key][user._cdata] = user


def _has_other_holders(storage: torch.UntypedStorage, tensors: Collection[torch.Tensor]) -> bool:
    """Whether `tensors` are held by more than their Python objects and their views."""
    views = Counter(tensor._base._cdata for tensor in tensors if tensor._base is not None)
    others = sum(
        tensor._use_count() - 1 - views[tensor._cdata]  # type: ignore[attr-defined]
        for tensor in tensors
        # Autograd holds these, and `__dlpack__` refuses them.
        if not tensor.requires_grad
    )
    # Each tensor that was not found may be one more view.
    return bool(others > tensor_count(storage) - len(tensors))


def _holders(tensors: Iterable[torch.Tensor]) -> Iterator[tuple[int, object]]:
    """Keys for a storage and for one tensor over it: one of `tensors`, its base or its part."""
    for tensor in tensors:
        # Some subclasses and layouts have no storage.
        with contextlib.suppress(RuntimeError):
            if parts := _SPARSE_PARTS.get(tensor.layout):
                for part in parts:
                    yield getattr(tensor, part)().untyped_storage()._cdata, (tensor._cdata, part)
                continue
            key = tensor.untyped_storage()._cdata
            yield key, tensor._cdata
            if tensor._base is not None and tensor._base.layout is torch.strided:
                yield key, tensor._base._cdata


def _all_views() -> Iterator[torch.Tensor]:
    yield from [tensor for tensor in _all_tensors() if tensor._base is not None]


def _held_by_objects(storages: Container[int]) -> Iterator[torch.Tensor]:
    """The tensors over `storages` that a dict, a list or the like holds, as in a checkpoint.

    The garbage collector knows nothing of arrays, so it does not find their references.
    """
    tensors = {id(t): t for t in _all_tensors() if any(k in storages for k, _ in _holders([t]))}
    # All of this runs inside one call to C, so no other thread runs while we hold every object.
    everything = chain.from_iterable(starmap(gc.get_objects, [()]))
    referents = chain.from_iterable(map(gc.get_referents, everything))
    references = Counter(filter(tensors.__contains__, map(id, referents)))
    # One reference is from `tensors`.
    yield from (tensors[key] for key, count in references.items() if count > 1)


def _all_tensors() -> list[torch.Tensor]:
    classes = [torch.Tensor]
    for known in classes:
        classes += type.__subclasses__(known)
    # An instance refers to its class. gc.get_objects() is unsafe here: while we held that list, a
    # thread that is building a tuple would fail with SystemError.
    found = gc.get_referrers(*classes)
    # isinstance() would wake lazy proxies, by asking for their __class__.
    return [value for value in found if issubclass(type(value), torch.Tensor)]
