"""Datasets, and the comparison of batches."""

import dataclasses

import numpy as np
import torch

KiB, MiB = 1 << 10, 1 << 20


class Items(torch.utils.data.Dataset):
    """`make(index)` for each index."""

    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def pattern(index, size):
    """`size` bytes that differ from those of any other index, and from themselves when shifted."""
    return torch.arange(size // 4, dtype=torch.int32).add_(index * 7919)


class Patterns(torch.utils.data.Dataset):
    def __init__(self, length, size=64 * KiB):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return pattern(index, self.size), index

    def check(self, batch):
        """Assert that a collated batch is right, and return its indices."""
        rows, indices = batch
        for row, index in zip(rows, indices.tolist(), strict=True):
            assert torch.equal(row, pattern(index, self.size)), f"sample {index} is wrong"
        return indices.tolist()

    def check_epoch(self, batches):
        assert [i for batch in batches for i in self.check(batch)] == list(range(self.length))


def as_is(batch):
    return batch


def assert_same(got, expected, path="batch"):
    """The same types, dtypes, shapes and bits, all the way down."""
    assert type(got) is type(expected), path
    if isinstance(expected, torch.Tensor):
        _assert_same_tensor(got, expected, path)
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        if expected.dtype.hasobject or expected.dtype.names:
            assert got.tolist() == expected.tolist(), path
        else:
            assert got.tobytes() == expected.tobytes(), path
    elif isinstance(expected, dict):
        assert list(got) == list(expected), path
        for key in expected:
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(got) == len(expected), path
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(got), vars(expected), path)
    else:
        assert got == expected or (got != got and expected != expected), path


def _assert_same_tensor(got, expected, path):
    for name in ("dtype", "layout", "device", "requires_grad", "is_nested"):
        assert getattr(got, name) == getattr(expected, name), f"{path}.{name}"
    if expected.is_nested:
        return assert_same(got.unbind(), expected.unbind(), path)
    assert got.shape == expected.shape, path
    if not expected.is_meta:
        assert _bits(got) == _bits(expected), path


def _bits(tensor):
    tensor = tensor.detach()
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    dense = dense.as_subclass(torch.Tensor)
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
