import gc
import multiprocessing.synchronize
import random
import socket
import sys
import tempfile

import numpy as np
import pytest
import torch
from support.data import KiB, MiB, Patterns, assert_same, pattern
from support.lacks import lacks
from support.remote import Asker, Remote
from torch.utils.data import DataLoader

import shmloader
from portable.jobs import SPAWN, open_handles
from shmloader import SharedList, make_loader, stats
from shmloader._dataset import files

NAMES = {"pattern": pattern, "KiB": KiB, "MiB": MiB}


@pytest.fixture(scope="module")
def asker():
    """One start of two workers serves many tests."""
    dataset = Remote(
        table=torch.zeros(MiB),
        array=np.arange(3 * MiB),
        spare=[np.ones(size, np.uint8) for size in (2 * MiB, 3 * MiB, 100 * KiB)],
        live=torch.zeros(3).share_memory_(),
        own_bytes=files.own_bytes,
        items=SharedList({"n": n, "text": "x" * 100} for n in range(30_000)),
        empty=shmloader.empty,
        collate=torch.utils.data.default_collate,
        **NAMES,
    )
    return Asker(dataset, "spawn"), dataset


@pytest.fixture(autouse=True)
def no_worker_is_left():
    """Overrides the fixture that would kill the asker's."""


@pytest.mark.parametrize(
    "line",
    [
        "None, True, -1 << 40, 1 << 70, 0.1, float('inf'), 'é', b'b', {'a': [()]}",
        "[pattern(1, size) for size in (0, 4, 16 * KiB - 4, 16 * KiB, 70 * KiB, MiB, 20 * MiB)]",
        "[pattern(2, 2 * MiB).to(it) for it in (torch.bool, torch.bfloat16, torch.cfloat)]",
        "[(m.t(), m[::3], m[:, 5], m[7].expand(9, -1)) for m in [pattern(3, MiB).view(512, -1)]]",
        "[np.arange(n).astype(it) for n in (3, MiB) for it in ('i1', 'i4', 'i8', 'u8', 'f8', 'l')]",
        "np.asfortranarray(np.arange(MiB).reshape(1024, -1)), np.array(['a', None]), np.float32(1)",
        "[pattern(n, 400) for n in range(5000)]",
        "torch.eye(300).to_sparse(), torch.ones(MiB, requires_grad=True)",
        "collate([{'x': pattern(n, MiB), 'y': n << 33, 'z': n / 3} for n in range(6)])",
        "empty((3, MiB)).fill_(7)",
        "array[::1000], table.sum(), items[-1], list(items[100:103])",
    ],
)
def test_a_batch_is_as_with_no_workers(asker, line):
    workers, dataset = asker
    for batch in workers.each(line):
        assert_same(batch, dataset[line])


def test_batches_that_are_kept_stay_right_and_take_no_handles(asker):
    workers, _ = asker
    workers.each("0")
    before = open_handles()
    sizes = [(20 * KiB, MiB, 3 * MiB)[n % 3] for n in range(150)]
    workers.lines[:] = [
        f"(it := pattern({n}, {size}), it.numpy() + 1)" for n, size in enumerate(sizes)
    ]
    kept = list(workers.loader)
    for _ in workers.loader:
        pass
    for n, size in enumerate(sizes):
        assert_same(kept[n], (pattern(n, size), pattern(n, size).numpy() + 1))
    assert open_handles() <= before


def test_a_task_larger_than_its_ring_arrives(asker):
    assert asker[0].each(f"len('{'x' * MiB}')") == [MiB] * 2


def test_the_trainers_writes_to_a_tensor_reach_the_workers(asker):
    workers, dataset = asker
    assert workers.after(lambda: dataset.table[-1:].fill_(5), "table[-1].item()") == 5
    dataset.table.zero_()
    assert workers.each("table[-1].item()") == [0, 0]


def test_a_tensor_that_was_shared_stays_so(asker):
    workers, dataset = asker
    workers.first("live.fill_(4)")
    assert dataset.live.tolist() == [4] * 3 and workers.each("int(live[0])") == [4, 4]


def test_each_worker_has_its_own_arrays_and_can_free_one(asker):
    workers, dataset = asker
    workers.first("[it.fill(9) for it in spare]")
    assert workers.each("[int(it[-1]) for it in spare]") == [[9] * 3, [1] * 3]
    assert all(it.all() and it.max() == 1 for it in dataset.spare)
    before, _, after = workers.first("own_bytes(), spare.pop(0).size, own_bytes()")
    assert before - after == (2 * MiB if sys.platform == "win32" else 0)


def test_an_error_of_torchs_in_a_sample_arrives(asker):
    with pytest.raises(RuntimeError, match="must match the size"):
        asker[0].first("torch.ones(2) + torch.ones(3)")


class Draws(Patterns):
    def __getitem__(self, index):
        return *super().__getitem__(index), random.random(), np.random.rand(), torch.rand(2)


def test_order_and_seeds_are_stocks_and_the_times_add_up():
    def loader(make):
        generator = torch.Generator().manual_seed(3)
        return make(Draws(40, 512 * KiB), 4, True, num_workers=2, generator=generator, **SPAWN)

    ring, batches = loader(make_loader), []
    for batch in ring:
        batches.append([part.clone() for part in batch])
    assert_same(batches, list(loader(DataLoader)))
    report = stats(ring)
    assert (report.transport, report.batches, report.streamed) == ("ring", 10, 0)
    assert report.zero_copy == (0 if lacks("hole punching") else 10)
    assert 0 < report.startup_seconds < 600 and 0 < report.loading_seconds < 600


def test_a_batch_larger_than_all_the_shared_memory_streams():
    dataset = Patterns(4, 5 * MiB)
    loader = make_loader(dataset, 2, num_workers=1, ring_bytes="256KiB", **SPAWN)
    dataset.check_epoch(loader)
    assert stats(loader).streamed == 2


def refuse(*args, **kwargs):
    raise AssertionError("the ring must not need this")


def forbid(_=None, change=setattr):
    change(socket.socket, "__init__", refuse)
    change(multiprocessing.synchronize.SemLock, "__init__", refuse)
    change(tempfile, "_get_candidate_names", refuse)


def test_epochs_need_no_socket_semaphore_or_file_and_leave_only_their_batches(monkeypatch):
    forbid(change=monkeypatch.setattr)
    dataset, kept, handles = Patterns(8, MiB), [], []
    loader = make_loader(dataset, 2, num_workers=1, worker_init_fn=forbid, **SPAWN)
    for _ in range(4):
        kept.append(list(loader))
        gc.collect()
        shmloader._core.drop_warm_arena()
        handles.append(open_handles())
    for epoch in kept:
        dataset.check_epoch(epoch)
    assert handles[-1] <= handles[0]
