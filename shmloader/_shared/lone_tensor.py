"""Pickles only a tensor's own elements. torch's way is slow, and takes a view's whole storage."""

from collections.abc import Callable
from typing import Any

import torch

from shmloader._codec.tensor_parts import as_bytes, with_grad
from shmloader._errors import ShmLoaderError


def _reduce_in_band(tensor: torch.Tensor) -> Any:
    dense = tensor.clone()
    elements = bytearray(as_bytes(dense.untyped_storage()).numpy().data)
    return _tensor, (elements, dense.dtype, tuple(dense.shape), dense.stride())


def reduce_lone_tensor(
    tensor: torch.Tensor, reduce_plain: Callable[[torch.Tensor], Any] = _reduce_in_band
) -> Any:
    """`reduce_plain` gets a CPU tensor that has elements, and nothing else to pickle."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    if type(tensor) is not torch.Tensor or vars(tensor):
        try:
            from shmloader._compat.tensors import with_plain_base
        except ShmLoaderError:
            return NotImplemented  # This torch has changed, so leave the tensor to it.
        return with_plain_base(tensor.__reduce_ex__(4), tensor.dtype, with_grad)
    if tensor.is_quantized:
        return NotImplemented
    if not tensor.numel():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(4)
    if tensor.requires_grad:
        return with_grad, (tensor.detach(), True)
    return reduce_plain(tensor)


def _tensor(elements: bytearray, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    # The clone is an ordinary tensor: aligned, resizable, and not a view.
    return torch.frombuffer(elements, dtype=dtype).as_strided(shape, strides).clone()


# What a tensor's pickle calls. Stored lists hold the keys and the arguments, so neither may change.
REBUILDERS: dict[str, Any] = {"tensor": _tensor, "with_grad": with_grad}
