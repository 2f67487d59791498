"""A batch is the consumer's for as long as anything refers to its memory."""

import copy
import functools
import gc
import io
import itertools
import multiprocessing
import os
import threading
import types

import numpy as np
import pytest
import torch
from support import procfs
from support.data import Items, KiB, MiB, Patterns, as_is, pattern
from torch.utils.data import TensorDataset, default_collate

import shmloader
from shmloader import make_loader, stats

SIZE = 256 * KiB


def rows(count, size=SIZE, **options):
    """Each batch is pattern(index), with a leading dimension of one."""
    return make_loader(Items(lambda i: pattern(i, size), count), num_workers=1, **options)


def fill_empty(samples):
    batch = shmloader.empty((len(samples), len(samples[0])), dtype=torch.int32)
    return torch.stack(samples, out=batch)


def through_new_shared(samples):
    """As the collate functions of PyG and MONAI do."""
    first = samples[0]
    assert first._typed_storage()._new_shared(0, device=first.device)._size() == 0
    storage = first._typed_storage()._new_shared(len(samples) * len(first), device=first.device)
    return torch.stack(samples, out=first.new(storage).resize_(len(samples), len(first)))


@pytest.mark.parametrize(
    "collate",
    [default_collate, lambda b: default_collate(b).add_(0)[0:], fill_empty, through_new_shared],
    ids=["default", "custom", "empty", "_new_shared"],
)
@pytest.mark.needs("hole punching")
def test_the_trainer_reads_the_very_memory_that_collate_wrote(collate):
    def place(tensor):
        start, _ = next(m for m in procfs.segment_mappings() if m[0] <= tensor.data_ptr() < m[1])
        return tensor.data_ptr() - start

    def located(samples):
        batch = collate(samples)
        return batch, place(batch)

    loader = rows(20, batch_size=2, collate_fn=located)
    for number, (batch, written_at) in enumerate(loader):
        assert place(batch) == written_at
        assert torch.equal(batch[1], pattern(2 * number + 1, SIZE))
    assert stats(loader).zero_copy == 10


@pytest.mark.needs("hole punching")
def test_large_tensors_lie_in_the_segment_and_small_ones_do_not():
    loader = make_loader([(pattern(0, SIZE), torch.ones(8))], collate_fn=as_is, num_workers=1)
    [[(large, small)]] = loader
    assert procfs.in_segment(large)
    assert not procfs.in_segment(small)
    assert large.data_ptr() % 64 == small.data_ptr() % 64 == 0
    assert stats(loader).copied == 1


def test_new_shared_is_zeroed_as_a_new_file_is():
    def count_nonzero_then_fill(samples):
        batch = samples[0].new(samples[0]._typed_storage()._new_shared(len(samples[0])))
        return int(batch.count_nonzero()), batch.fill_(1)

    assert [count for count, _ in rows(20, collate_fn=count_nonzero_then_fill)] == [0] * 20


def test_a_kept_slice_of_a_collate_output_pins_only_its_own_size():
    loader = rows(640, 64 * KiB, batch_size=32, collate_fn=lambda b: default_collate(b)[0])
    for index, row in enumerate(list(loader)):
        assert torch.equal(row, pattern(32 * index, 64 * KiB))
    assert stats(loader).segment_bytes < 6 * MiB


def test_empty_outside_a_worker():
    assert shmloader.empty((2, 3)).shape == (2, 3)
    assert shmloader.empty(5).dtype is torch.get_default_dtype()
    assert shmloader.empty(torch.Size([0]), dtype=torch.int8).dtype is torch.int8


def saved_by_autograd(tensor):
    weight = torch.ones(tensor.shape, requires_grad=True)
    loss = (weight * tensor.view(torch.float32)).sum()
    return lambda: torch.autograd.grad(loss, weight)[0].view(torch.int32)


def numpy_then_shared(tensor):
    array = tensor.numpy()
    tensor.share_memory_()
    return array


HOLDS = {
    "detach": (torch.Tensor.detach, as_is),
    "numpy": (torch.Tensor.numpy, torch.from_numpy),
    "view": (lambda t: t.view(-1)[:], as_is),
    "dlpack": (torch.to_dlpack, torch.from_dlpack),
    "storage": (torch.Tensor.untyped_storage, lambda s: torch.empty(0).int().set_(s)),
    "memoryview": (lambda t: memoryview(t.numpy()), lambda m: torch.from_numpy(np.asarray(m))),
    "numpy, then share_memory_": (numpy_then_shared, torch.from_numpy),
    "autograd": (saved_by_autograd, lambda gradient: gradient()),
}


@pytest.mark.parametrize("size", [KiB, SIZE])
@pytest.mark.parametrize("name", HOLDS)
def test_a_batch_kept_only_through(name, size):
    hold, recover = HOLDS[name]
    kept = {i: hold(batch) for i, batch in enumerate(rows(40, size)) if i % 5 == 0}
    gc.collect()
    for index, held in kept.items():
        assert torch.equal(recover(held).reshape(-1), pattern(index, size))


@pytest.mark.parametrize("ring_bytes", [None, "2MiB"])
@pytest.mark.needs("hole punching")
def test_keeping_far_more_than_the_segment(ring_bytes):
    dataset = Patterns(1600, SIZE)
    loader = make_loader(dataset, 2, num_workers=2, ring_bytes=ring_bytes)
    batches = list(loader)
    dataset.check_epoch(batches)
    # In an arena that grows, kept batches take their own size and cost no copy.
    assert stats(loader).segment_bytes <= (4 * MiB if ring_bytes else 1600 * SIZE + 2 * MiB)
    assert ring_bytes or stats(loader).zero_copy == 800


@pytest.mark.needs("hole punching")
def test_holding_33_batches_at_a_time_copies_none():
    loader = rows(200)
    batches = iter(loader)
    while window := list(itertools.islice(batches, 33)):
        assert all(map(procfs.in_segment, window))
    assert stats(loader).zero_copy == 200


@pytest.mark.parametrize("ring_bytes", [None, "1MiB"])
def test_batches_that_grow_ten_thousand_fold(ring_bytes):
    sizes = [int(4 * KiB * 10 ** (step / 4)) for step in range(17)]
    dataset = Items(lambda i: pattern(i, sizes[i]), len(sizes))
    batches = list(make_loader(dataset, num_workers=2, ring_bytes=ring_bytes))
    assert sizes[-1] == 10_000 * sizes[0]
    for index, batch in enumerate(batches):
        assert torch.equal(batch[0], pattern(index, sizes[index]))


def test_batches_that_outgrow_the_mapping_while_earlier_ones_are_kept():
    sizes = [SIZE, SIZE, 140 * MiB, SIZE]
    batches = list(make_loader(Items(lambda i: pattern(i, sizes[i]), 4), num_workers=1))
    for index, batch in enumerate(batches):
        assert torch.equal(batch[0], pattern(index, sizes[index]))


@pytest.mark.parametrize("collate", [default_collate, torch.stack])
def test_a_40_mib_batch_through_1_mib(collate):
    loader = rows(12, 10 * MiB, batch_size=4, ring_bytes="1MiB", collate_fn=collate)
    for index, row in enumerate(itertools.chain.from_iterable(loader)):
        assert torch.equal(row, pattern(index, 10 * MiB))
    assert (stats(loader).streamed, stats(loader).segment_bytes) == (3, MiB)


@pytest.mark.parametrize("ring_bytes", [None, 1])
def test_index_lists_larger_than_the_ring(ring_bytes):
    loader = make_loader(
        range(1_000_000), 100_000, num_workers=2, ring_bytes=ring_bytes, persistent_workers=True
    )
    next(iter(loader))
    assert torch.equal(torch.cat(list(loader)), torch.arange(1_000_000))


@pytest.mark.parametrize("ring_bytes", [None, "512KiB"])
def test_a_collate_output_that_is_kept_refilled_and_sent_again(ring_bytes):
    kept = []

    def refill(samples):
        kept[:] = kept or [default_collate(samples)]
        return kept[0].copy_(samples[0])

    batches = list(rows(10, collate_fn=refill, ring_bytes=ring_bytes))
    assert [batch[0, 0] for batch in batches] == [pattern(i, 4)[0] for i in range(10)]


def test_the_trainers_writes_do_not_reach_a_workers_cache():
    cache = []

    def cached(samples):
        cache[:] = cache or [default_collate(samples)]
        return cache[0]

    for batch in rows(10, collate_fn=cached):
        assert torch.equal(batch[0], pattern(0, SIZE))
        batch.zero_()


def test_collate_outputs_that_are_dropped_are_reused():
    loader = rows(200, collate_fn=lambda b: default_collate(b)[0, 0].item())
    assert list(loader) == [pattern(i, 4)[0] for i in range(200)]
    assert stats(loader).high_water_bytes == SIZE


def test_batches_dropped_on_another_thread():
    loader, right = rows(300), []
    for index, batch in enumerate(loader):
        held = [batch]
        del batch
        thread = threading.Thread(
            target=lambda h, i: right.append(torch.equal(h.pop()[0], pattern(i, SIZE))),
            args=(held, index),
        )
        thread.start()
        thread.join()
    assert right == [True] * 300
    assert stats(loader).high_water_bytes <= 4 * SIZE


def test_received_tensors_are_ordinary():
    [[first, second]] = make_loader(
        [torch.rand(256, 256), torch.rand(256, 256)], 2, collate_fn=as_is, num_workers=1
    )
    before = second.clone()
    file = io.BytesIO()
    torch.save(first, file)
    assert first.nbytes < file.tell() < first.nbytes + 4096
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True), first)

    twin, version = copy.deepcopy(first), second._version
    first.mul_(2).detach_()
    assert torch.equal(first, twin * 2)
    assert second._version == version
    with pytest.raises(RuntimeError, match="not resizable"):
        first.resize_(512, 256)
    assert torch.equal(second, before)

    second.requires_grad_().square().sum().backward()
    assert torch.equal(second.grad, 2 * before)


def test_a_received_tensor_can_be_sent_on():
    there, back = multiprocessing.SimpleQueue(), multiprocessing.SimpleQueue()
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: back.put(there.get().sum().item()))
    child.start()
    [batch] = rows(1)
    there.put(batch)
    assert back.get() == pattern(0, SIZE).sum()
    child.join()


@pytest.mark.parametrize("closes_descriptors", [False, True])
def test_a_forked_child_keeps_seeing_a_batch_that_the_trainer_dropped(closes_descriptors):
    batches = iter(rows(40))
    batch = next(batches)
    go = multiprocessing.Event()
    if (pid := os.fork()) == 0:
        if closes_descriptors:
            os.closerange(3, 10_000)
        os._exit(0 if go.wait(60) and torch.equal(batch[0], pattern(0, SIZE)) else 1)
    del batch
    assert sum(1 for _ in batches) == 39
    go.set()
    assert os.waitpid(pid, 0)[1] == 0


def halve(rows, index):
    row = rows[index]
    row /= 2
    return row.sum()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("wrap", [as_is, lambda array: types.SimpleNamespace(array=array)])
def test_a_forked_childs_writes_to_a_numpy_batch_stay_its_own(wrap, persistent):
    first = make_loader(
        Items(lambda i: np.full(SIZE // 4, i, np.float32), 16),
        4,
        collate_fn=lambda samples: wrap(np.stack(samples)),
        num_workers=2,
        persistent_workers=persistent,
    )
    kept = [row for batch in first for row in getattr(batch, "array", batch)]
    second = make_loader(Items(functools.partial(halve, kept), 16), None, num_workers=2)
    for _ in range(3):
        assert list(second) == [index * SIZE / 8 for index in range(16)]
    assert [row[-1] for row in kept] == list(range(16))


@pytest.mark.needs("copy-on-write segments")
@pytest.mark.needs("hole punching")
def test_the_trainers_writes_to_a_numpy_batch_reach_neither_a_child_nor_a_later_batch():
    loader = rows(40, collate_fn=lambda samples: samples[0].numpy().copy())
    for index, batch in enumerate(loader):
        assert np.array_equal(batch, pattern(index, SIZE))
        theirs, ours = os.pipe()
        if (pid := os.fork()) == 0:
            os.read(theirs, 1)
            os._exit(not np.array_equal(batch, pattern(index, SIZE)))
        batch[:] = -1
        os.write(ours, b"!")
        assert os.waitpid(pid, 0)[1] == 0
        os.close(theirs)
        os.close(ours)
    assert stats(loader).zero_copy == 39


def test_blocks_come_back_once_the_child_is_gone():
    loader = rows(300)
    for index, _ in enumerate(loader):
        if index % 10 == 0:
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
    assert stats(loader).high_water_bytes <= 4 * SIZE


def test_a_batch_serves_as_the_dataset_of_another_loader():
    batches = iter(rows(30))
    inner = make_loader(TensorDataset(next(batches)), num_workers=1, persistent_workers=True)
    list(inner)
    del inner.dataset.tensors
    inner.dataset.tensors = (torch.zeros(1),)
    assert sum(1 for _ in batches) == 29
    [[row]] = inner
    assert torch.equal(row[0], pattern(0, SIZE))
