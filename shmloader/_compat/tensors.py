"""The private names of torch's tensors that sending a batch needs."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shmloader._compat.lookup import need

_get_shared_fd = need("torch", "UntypedStorage._get_shared_fd")
_rebuild_subclass = need("torch._tensor", "_rebuild_from_type_v2")
_rebuild_strided = [need("torch._utils", f"_rebuild_tensor_{form}") for form in ("v2", "v3")]
# What torch registers with multiprocessing's pickler.
TORCHS_REDUCERS: dict[type, Any] = {
    torch.Tensor: need("torch.multiprocessing.reductions", "reduce_tensor"),
    torch.nn.Parameter: need("torch.multiprocessing.reductions", "reduce_tensor"),
    torch.UntypedStorage: need("torch.multiprocessing.reductions", "reduce_storage"),
}


def is_live_shared(storage: torch.UntypedStorage) -> bool:
    """Whether torch can hand this very memory to another process."""
    if not storage.is_shared():
        return False
    if sys.platform == "win32":
        return True  # There are no descriptors, and asking would raise, slowly.
    try:
        # A mapped file counts as shared too, but keeps no descriptor.
        return bool(_get_shared_fd(storage) >= 0)
    except RuntimeError:
        return True  # Shared by file name.


# A torch without these names still works, but a custom collate's batches cost a copy.
CAN_COUNT_HOLDERS = hasattr(torch._C, "_storage_Use_Count") and hasattr(torch.Tensor, "_use_count")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which `tensor` is a view, or else `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def holders(tensor: Any) -> list[int]:
    """Count each kind of reference that leads to the tensor's memory."""
    storage, base = tensor.untyped_storage(), tensor._base
    counts = [tensor._use_count(), sys.getrefcount(tensor), weakref.getweakrefcount(tensor)]
    counts.append(torch._C._storage_Use_Count(storage._cdata))
    counts += sys.getrefcount(storage), weakref.getweakrefcount(storage)
    if base is not None:
        counts += base._use_count(), sys.getrefcount(base), weakref.getweakrefcount(base)
    return counts


def with_plain_base(
    reduced: Any, dtype: torch.dtype, rebuild: Callable[[torch.Tensor, bool], torch.Tensor]
) -> Any:
    """Rewrite a subclass's `__reduce_ex__` result to hold a plain view, not its whole storage."""
    if not isinstance(reduced, tuple) or reduced[0] is not _rebuild_subclass:
        return reduced
    function, subclass, arguments, state = reduced[1]
    # Both forms have six arguments, and may then have a dict of conjugate and negative bits.
    if function not in _rebuild_strided or any(isinstance(a, dict) for a in arguments[6:]):
        return reduced
    storage, offset, shape, strides, requires_grad = arguments[:5]
    storage = getattr(storage, "_untyped_storage", storage)
    if storage.device.type != "cpu":
        return reduced
    base = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
    return (_rebuild_subclass, (rebuild, subclass, (base, requires_grad), state), *reduced[2:])
