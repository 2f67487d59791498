"""Objects to and from a channel. Knows tensors and arrays, and nothing of processes."""

import torch

from shmloader import _core


def _in_numpy(dtype: torch.dtype) -> object:
    """None if NumPy lacks the type, or if this torch cannot work with this NumPy."""
    # Merely making a tensor of an experimental dtype can warn.
    common = (torch.float32, torch.float64, torch.float16, torch.bool, torch.uint8, torch.int8)
    if dtype not in (*common, torch.int16, torch.int32, torch.int64):
        return None
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except RuntimeError:
        return None


# The native codec takes every dtype whose bytes are its values, which leaves out the quantized.
_dtypes = {
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}
_core.bind_torch({dtype: _in_numpy(dtype) for dtype in sorted(_dtypes, key=str)})
