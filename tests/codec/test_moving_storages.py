"""Other code may move or reuse a tensor's memory while the transport is taking its bytes."""

import sys
import threading

import numpy as np
import pytest
import torch
from support.data import Items, KiB, MiB, as_is, assert_same, pattern

from shmloader import SerializationError, make_loader


class WhenPickled:
    """Runs `action`, and then has the allocator hand out and spoil what that has freed."""

    def __init__(self, action, size):
        self.action, self.size = action, size

    def __reduce__(self):
        self.action()
        for _ in range(4):
            torch.full((self.size // 4,), -1)
        return int, ()


def one_by_one(make, length, **options):
    return make_loader(Items(make, length), None, collate_fn=as_is, num_workers=1, **options)


@pytest.mark.parametrize("ring_bytes", [None, "64KiB"])
@pytest.mark.parametrize("size", [4 * KiB, 512 * KiB, 40 * MiB])
def test_a_tensor_that_a_later_field_moves_to_shared_memory(size, ring_bytes):
    def make(index):
        tensor = pattern(index, size)
        return tensor, WhenPickled(tensor.share_memory_, size)

    for index, (tensor, _) in enumerate(one_by_one(make, 3, ring_bytes=ring_bytes)):
        assert torch.equal(tensor, pattern(index, size))


@pytest.mark.parametrize("size", [4 * KiB, 512 * KiB])
def test_a_tensor_that_a_later_field_grows(size):
    def make(index):
        tensor = pattern(index, size)
        return tensor, WhenPickled(lambda: tensor.resize_(size), size)

    for index, (tensor, _) in enumerate(one_by_one(make, 3)):
        assert torch.equal(tensor, pattern(index, size))


def test_a_tensor_that_a_later_field_empties_is_that_batchs_error():
    def make(index):
        tensor = pattern(index, 512 * KiB)
        return tensor, WhenPickled(lambda: index or tensor.untyped_storage().resize_(0), KiB)

    batches = iter(one_by_one(make, 2))
    with pytest.raises(SerializationError, match="does not hold all of its elements"):
        next(batches)
    assert torch.equal(next(batches)[0], pattern(1, 512 * KiB))


@pytest.mark.parametrize("ring_bytes", [None, "64KiB"])
@pytest.mark.parametrize("change", ["overwrite", "resize", "move its tensor"])
def test_an_array_is_taken_as_pickle_reaches_it(change, ring_bytes):
    def make(index):
        tensor = pattern(index, 512 * KiB)
        array = tensor.numpy() if change == "move its tensor" else tensor.numpy().copy()
        action = {
            "overwrite": lambda: array.fill(-1),
            "resize": lambda: array.resize(MiB, refcheck=False),
            "move its tensor": tensor.share_memory_,
        }[change]
        return array, array[::2], array.reshape(256, -1).T, WhenPickled(action, 512 * KiB)

    for index, batch in enumerate(one_by_one(make, 3, ring_bytes=ring_bytes)):
        array = pattern(index, 512 * KiB).numpy()
        assert_same(batch, (array, array[::2], array.reshape(256, -1).T, 0))


class AlsoQueued(torch.utils.data.Dataset):
    """A queue's feeder thread moves each sample to shared memory at a moment of its own."""

    def __init__(self, dtype):
        self.dtype, self.queue = dtype, None

    def __len__(self):
        return 8 * 60

    def __getitem__(self, index):
        if self.queue is None:
            sys.setswitchinterval(1e-5)
            self.queue = torch.multiprocessing.Queue()
            self.queue.cancel_join_thread()
            threading.Thread(target=self.drain, daemon=True).start()
        sample = pattern(index, 512 * KiB).view(self.dtype)
        self.queue.put(sample)
        return sample

    def drain(self):
        while True:
            self.queue.get()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.int32, {}),
        (torch.complex64, {}),
        (torch.int32, {"ring_bytes": "64KiB"}),
    ],
    ids=["default", "outside DLPack", "streamed"],
)
def test_samples_that_another_thread_moves(dtype, options):
    for number, batch in enumerate(make_loader(AlsoQueued(dtype), 8, num_workers=1, **options)):
        for index, row in enumerate(batch, 8 * number):
            assert np.array_equal(row.view(torch.int32), pattern(index, 512 * KiB))
