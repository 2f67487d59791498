"""empty() takes and refuses the same arguments in a worker as torch.empty does anywhere."""

import warnings

import numpy as np
import pytest
import torch
from support.data import Items
from support.procfs import in_segment

import shmloader

DTYPES = [
    *sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str),
    *(None, bool, int, float, complex, str, "float32", np.float32, np.dtype("f4"), torch.Tensor),
]
SHAPES = [
    *((300, 100), [30_000], 30_000, torch.Size([300, 100]), (np.int64(300), torch.tensor(100))),
    *((), (0,), (30_000, 0), (-1,), (-300, -100), (1.5, 30_000), None),
    *((1 << 63,), (-(1 << 70),), (1 << 62, 8), (1 << 62, 1 << 62, 0)),
    *((1,) * n + (30_000,) for n in (7, 31, 63, 64, 300)),
]
CASES = [((300, 100), dtype) for dtype in DTYPES] + [(shape, torch.int8) for shape in SHAPES]


def outcome(empty, shape, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tensor = empty(shape, dtype=dtype)
        except Exception as error:
            return type(error).__name__
    return f"{tensor.dtype} {tensor.shape} {tensor.stride()} {tensor.is_quantized}"


def test_every_dtype_and_shape_behaves_as_with_torch_empty():
    expected = [outcome(torch.empty, *case) for case in CASES]
    assert [outcome(shmloader.empty, *case) for case in CASES] == expected
    dataset = Items(lambda index: outcome(shmloader.empty, *CASES[index]), len(CASES))
    assert list(shmloader.make_loader(dataset, None, num_workers=1)) == expected


@pytest.mark.needs("hole punching")
def test_a_python_type_as_the_dtype_still_costs_no_copy():
    dataset = Items(lambda _: shmloader.empty(100_000, dtype=bool).fill_(True), 1)
    loader = shmloader.make_loader(dataset, None, num_workers=1)
    [mask] = loader
    assert mask.dtype is torch.bool and mask.all() and in_segment(mask)
    assert shmloader.stats(loader).zero_copy == 1
