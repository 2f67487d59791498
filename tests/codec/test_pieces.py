"""Samples on their way from the worker that loaded them to the one that collates them."""

import collections
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from support.data import assert_same

from shmloader._codec import pieces

Pair = collections.namedtuple("Pair", "left right")


def travelled(sample):
    data = b"".join(map(bytes, pieces.pack({3: sample}).parts))

    def read(offset, into):
        memoryview(into)[:] = data[offset : offset + len(into)]
        return True

    return pieces.unpack(read, 0)[3]


TABLE = torch.arange(240.0).reshape(4, 6, 10)
LEAVES = [
    *(TABLE.permute(2, 0, 1), TABLE[1:, 2:4, 3:], TABLE[0, 0, 1], TABLE[:0], TABLE.bfloat16()),
    *(TABLE[0, 0].expand(3, 10), TABLE > 9, TABLE.to(torch.complex128)[1:]),
    *(np.arange(7), np.asfortranarray(TABLE.numpy()), TABLE.numpy()[::-1, 1:], np.zeros((0, 3))),
    *(np.array(2.5), np.array(["ab", "c"]), np.broadcast_to(np.arange(3), (2, 3))),
    *(np.ones(2, ">i2"), np.ones(2, [("x", "u1"), ("y", "f8")]), np.frombuffer(b"abcde", "u1")[1:]),
]


@pytest.mark.parametrize("leaf", LEAVES, ids=range(len(LEAVES)))
def test_a_leaf_keeps_its_values_strides_and_alignment(leaf):
    assert_same(got := travelled(leaf), leaf)
    if isinstance(leaf, torch.Tensor):
        assert got.stride() == leaf.stride() and got.untyped_storage().resizable()
        assert not leaf.numel() or got.data_ptr() % 64 == leaf.data_ptr() % 64
    elif leaf.size:
        assert got.strides == leaf.strides
        assert (got.flags.writeable, got.flags.owndata) == (
            leaf.flags.writeable,
            leaf.flags.owndata,
        )


def test_containers_and_values():
    sample = {"a": [1, 2.5, None, True, b"x", "y", 1j], 2: Pair(np.float32(1), Path("a/b"))}
    assert_same(travelled((sample, TABLE.shape)), (sample, TABLE.shape))


def test_what_overlapped_or_was_one_object_still_is():
    tokens, boxes = torch.arange(9), []
    inputs, labels, array, again, first, second = travelled(
        (view := tokens[:-1], tokens[1:], tokens.numpy(), view, boxes, boxes)
    )
    inputs[1] = -1
    assert labels[0] == array[1] == -1 and again is inputs and first is second


class Colour(enum.IntEnum):
    RED = 1


class Marked(np.float32):
    pass


def with_a_field():
    (tensor := torch.ones(2)).origin = "x"
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        *(
            set,
            object,
            collections.OrderedDict,
            with_a_field,
            lambda: Colour.RED,
            lambda: Marked(1),
        ),
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch.ones(1000, 1000)[:, 0],
        lambda: np.ma.array([1]),
        lambda: np.array([None]),
    ],
)
def test_what_might_change_does_not_travel(make):
    with pytest.raises(pieces.CannotTravel):
        pieces.pack({0: [make()]})


def test_a_withdrawn_piece_is_not_unpickled():
    with pytest.raises(pieces.Withdrawn):
        pieces.unpack(lambda offset, into: False, 0)
