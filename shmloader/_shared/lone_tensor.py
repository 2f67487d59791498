"""Pickles only a tensor's own elements. torch's way is slow, and takes a view's whole storage."""

from typing import Any

import torch

from shmloader._codec.tensor_parts import as_bytes, with_grad
from shmloader._errors import ShmLoaderError


def reduce_lone_tensor(tensor: torch.Tensor) -> Any:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    if type(tensor) is not torch.Tensor or vars(tensor):
        try:
            from shmloader._compat.tensors import with_plain_base
        except ShmLoaderError:
            return NotImplemented  # This torch has changed, so leave the tensor to it.
        return with_plain_base(tensor.__reduce_ex__(4), tensor.dtype, with_grad)
    if tensor.is_quantized or not tensor.numel():
        return NotImplemented
    if tensor.requires_grad:
        return with_grad, (tensor.detach(), True)
    dense = tensor.clone()
    elements = bytearray(as_bytes(dense.untyped_storage()).numpy().data)
    return _tensor, (elements, dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(elements: bytearray, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    # The clone is an ordinary tensor: aligned, resizable, and not a view.
    return torch.frombuffer(elements, dtype=dtype).as_strided(shape, strides).clone()
