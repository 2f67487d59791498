"""Takes apart what is no plain tensor, so that its bytes are copied as a plain tensor's are."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from shmloader._attributes import attributes
from shmloader._device.containers import Parts
from shmloader._device.own_to import call_to, parts_of_object, pinned_to


def take_apart(device: torch.device, value: Any) -> Parts:
    """For a device with streams. No `join` may run before the consumer's stream has the copies."""
    if not isinstance(value, torch.Tensor):
        return parts_of_object(value, device)
    if not value.is_cpu or value.grad_fn:  # `to` keeps the tensor in its graph.
        return Parts((), lambda _: pinned_to(value, device))
    if value.requires_grad:
        return Parts((value.detach(),), lambda moved: _leaf_like(value, moved[0]))
    return _parts_of_tensor(value, device) or Parts((), lambda _: pinned_to(value, device))


def keep_whole(device: torch.device, value: Any) -> Parts:
    """For a device with no streams."""
    return Parts((), lambda _: _plainly_to(value, device))


def _plainly_to(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor):
        clone = copy.copy(value)  # Its `to` may work in place, and it may be the dataset's own.
        moved = clone.to(device)
        return clone if moved is None else moved
    if type(value) is torch.nn.Parameter or (value.requires_grad and value.is_leaf):
        return _leaf_like(value, value.detach().to(device))
    return value.to(device)


def _leaf_like(leaf: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    if type(leaf) is torch.nn.Parameter:
        return torch.nn.Parameter(moved, leaf.requires_grad)
    return moved.requires_grad_()


def _parts_of_tensor(tensor: Any, device: torch.device) -> Parts | None:
    cls = type(tensor)
    if cls is torch.nn.Parameter:
        return Parts((tensor.detach(),), lambda moved: _leaf_like(tensor, moved[0]))
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return _parts_of_wrapper(tensor) if hasattr(cls, "__tensor_flatten__") else None
    if cls is not torch.Tensor:
        is_dense = tensor.layout is torch.strided
        return _parts_of_subclass(tensor, device) if is_dense else None
    if tensor.layout is torch.sparse_coo:
        return _parts_of_coordinates(tensor, device)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return _parts_of_compressed(tensor, tensor.crow_indices(), tensor.col_indices(), device)
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return _parts_of_compressed(tensor, tensor.ccol_indices(), tensor.row_indices(), device)
    if tensor.is_conj() or tensor.is_neg():
        return Parts((tensor.resolve_conj().resolve_neg(),), lambda moved: moved[0])
    if tensor.numel() == 0:
        return Parts((), lambda _: tensor.to(device))
    return None


def _parts_of_subclass(tensor: torch.Tensor, device: torch.device) -> Parts:
    """One with bytes of its own, such as torchvision's Image or MONAI's MetaTensor."""

    def join(moved: list[Any]) -> Any:
        twin = moved[0].as_subclass(type(tensor))
        for name, attribute in attributes(tensor).items():
            object.__setattr__(twin, name, attribute)
        return call_to(tensor, device, {id(tensor): twin})  # The class may move more than bytes.

    return Parts((torch.Tensor.as_subclass(tensor, torch.Tensor),), join)


def _parts_of_wrapper(tensor: Any) -> Parts:
    """One that holds other tensors, such as a jagged tensor or PyG's EdgeIndex."""
    names, context = tensor.__tensor_flatten__()
    unflatten: Callable[..., Any] = type(tensor).__tensor_unflatten__

    def join(moved: list[Any]) -> Any:
        inner = dict(zip(names, moved, strict=True))
        return unflatten(inner, context, tensor.size(), tensor.stride())

    return Parts([getattr(tensor, name) for name in names], join)


def _parts_of_coordinates(tensor: torch.Tensor, device: torch.device) -> Parts:
    def join(moved: list[Any]) -> Any:
        indices, values = moved
        return torch.sparse_coo_tensor(
            indices,
            values,
            tensor.shape,
            device=device,
            check_invariants=False,  # A check would wait for the device.
            is_coalesced=tensor.is_coalesced(),
        )

    # torch documents these two as the way to read a tensor that may not be coalesced.
    return Parts((tensor._indices(), tensor._values()), join)


def _parts_of_compressed(
    tensor: torch.Tensor, starts: torch.Tensor, indices: torch.Tensor, device: torch.device
) -> Parts:
    def join(moved: list[Any]) -> Any:
        starts, indices, values = moved
        return torch.sparse_compressed_tensor(
            starts,
            indices,
            values,
            tensor.shape,
            dtype=tensor.dtype,
            layout=tensor.layout,
            device=device,
            check_invariants=False,
        )

    return Parts((starts, indices, tensor.values()), join)
