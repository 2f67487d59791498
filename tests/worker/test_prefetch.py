"""Workers load prefetch_factor batches ahead while the trainer is away from next()."""

import multiprocessing

import pytest
import torch
from support.data import KiB, MiB, as_is, assert_same, pattern
from support.fresh import wait_for

from shmloader import make_loader

BATCHES = {
    "three small tensors": lambda i: [pattern(i + n, 12 * KiB) for n in range(3)],
    "a large tensor": lambda i: pattern(i, 2 * MiB),
    "many tensors": lambda i: list(pattern(i, 300 * 16 * KiB).view(300, -1).numpy()),
    "text": lambda i: f"{i:8}" * 100_000,
}


class Counting(torch.utils.data.Dataset):
    def __init__(self, make, length):
        self.make, self.length = make, length
        self.loaded = multiprocessing.Value("i", 0)

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        with self.loaded.get_lock():
            self.loaded.value += 1
        return self.make(indices[-1])


def check_prefetch(make, batch_size, prefetch, **options):
    ahead, batches = 2 * prefetch, 2 * prefetch + 3
    dataset = Counting(make, batch_size * batches)
    loader = make_loader(
        dataset, batch_size, collate_fn=as_is, num_workers=2, prefetch_factor=prefetch, **options
    )
    iterator = iter(loader)
    for number in range(batches):
        due = min(ahead + number, batches)
        wait_for(lambda due=due: dataset.loaded.value == due)
        assert_same(next(iterator), make(batch_size * (number + 1) - 1))


@pytest.mark.parametrize("ring_bytes", [None, "64KiB"])
@pytest.mark.parametrize("kind", BATCHES)
def test_whatever_the_size_of_a_result(kind, ring_bytes):
    prefetch = 64 if kind == "three small tensors" else 4
    check_prefetch(BATCHES[kind], 1, prefetch, ring_bytes=ring_bytes)


@pytest.mark.parametrize("ring_bytes", [None, 1])
def test_whatever_the_size_of_a_task(ring_bytes):
    check_prefetch(torch.tensor, 65536, 3, ring_bytes=ring_bytes)


def test_a_streamed_result_arrives_while_its_worker_is_stuck_in_the_next_batch():
    release = multiprocessing.Event()
    dataset = Counting(lambda i: pattern(i, MiB) if i == 0 else release.wait(60), 2)
    batches = iter(make_loader(dataset, collate_fn=as_is, num_workers=1, ring_bytes="64KiB"))
    wait_for(lambda: dataset.loaded.value == 2)
    assert torch.equal(next(batches), pattern(0, MiB))
    release.set()
    assert next(batches) is True
