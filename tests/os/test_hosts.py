"""Hosts on which descriptor sharing fails. Each epoch must finish with right values."""

import errno
import functools
import os
import shutil
import tempfile
import warnings

import pytest
import torch
from support import hosts, procfs
from support.data import Items, KiB, MiB, Patterns, assert_same, pattern
from support.fresh import run_fresh
from torch.utils.data import TensorDataset, default_collate

from shmloader import SegmentError, make_loader, stats


def outcomes(epoch, *args):
    """What the ring's epoch returns, and how stock's then fails on the same host."""
    ring = epoch(functools.partial(make_loader, num_workers=2), *args)
    try:
        epoch(functools.partial(make_loader, num_workers=2, transport="stock", timeout=3), *args)
    except Exception as error:
        return ring, f"{type(error).__name__}: {error}"
    return ring, None


def stack_on_the_heap(samples):
    return torch.stack([row for row, _ in samples]), torch.tensor([i for _, i in samples])


def large_epoch(make, collate=default_collate):
    """20 MiB batches, of which the consumer holds the last two."""
    dataset = Patterns(40, 5 * MiB)
    loader, held, seen = make(dataset, 4, collate_fn=collate), [], []
    for batch in loader:
        seen += dataset.check(batch)
        held = [*held[-1:], batch]
    assert seen == list(range(40))
    return stats(loader)


def small_epoch(make):
    loader = make(Patterns(40), 4)
    loader.dataset.check_epoch(loader)
    return stats(loader)


def without_sockets(method):
    hosts.deny(*hosts.SOCKETS)
    if method == "fork":
        return outcomes(small_epoch)
    return small_epoch(
        functools.partial(make_loader, num_workers=2, multiprocessing_context=method)
    )


def test_sockets_denied():
    ring, stock = run_fresh(without_sockets, "fork")
    assert ring.zero_copy == 10
    assert "timed out" in stock


def test_sockets_denied_under_spawn():
    assert run_fresh(without_sockets, "spawn").zero_copy == 10


def shared_tensor_without_sockets():
    shared = torch.rand(8, 100).share_memory_()
    hosts.deny(*hosts.SOCKETS)
    assert_same(list(make_loader(shared, None, num_workers=2)), list(shared))
    return True


def test_shared_tensors_are_copied_where_sockets_are_denied():
    assert run_fresh(shared_tensor_without_sockets)


@pytest.mark.needs("memfd")
def test_20_mib_batches_with_a_64_mib_dev_shm():
    ring, stock = run_fresh(outcomes, large_epoch, wrapper=hosts.with_dev_shm("size=64m"))
    assert ring.zero_copy == 10
    assert any(cause in stock for cause in ("No space left", "Bus error", "exited unexpectedly"))


@pytest.mark.needs("memfd")
def test_a_custom_collate_with_a_16_mib_dev_shm():
    wrapper = hosts.with_dev_shm("size=16m")
    ring, stock = run_fresh(outcomes, large_epoch, stack_on_the_heap, wrapper=wrapper)
    assert (ring.batches, ring.streamed) == (10, 0)
    assert stock


@pytest.mark.parametrize("host", [hosts.without_dev_shm, lambda: hosts.with_dev_shm("ro")])
@pytest.mark.needs("memfd")
def test_dev_shm_missing_or_read_only(host):
    ring, stock = run_fresh(outcomes, small_epoch, wrapper=host())
    assert ring.zero_copy == 10
    assert stock.startswith(("FileNotFoundError", "OSError"))


def keep_400(make):
    hosts.limit("NOFILE", 256)
    dataset = Patterns(400)
    dataset.check_epoch(batches := list(make(dataset)))
    return len(batches)


def test_keeping_400_batches_with_256_descriptors():
    ring, stock = run_fresh(outcomes, keep_400)
    assert ring == 400
    assert stock


def many_tensors(make):
    hosts.limit("NOFILE", 1024)
    dataset = Items(lambda i: [pattern(i + k, (1 + k % 2 * 19) * KiB) for k in range(600)], 6)
    batches = list(make(dataset, None))
    assert_same(batches, [dataset[i] for i in range(6)])
    return len(batches)


def test_600_tensors_in_a_batch_with_1024_descriptors():
    ring, stock = run_fresh(outcomes, many_tensors)
    assert ring == 6
    assert stock


def test_a_long_tmpdir(tmp_path):
    folder = tmp_path / ("t" * 120)
    folder.mkdir()
    ring, _ = run_fresh(outcomes, small_epoch, env={"TMPDIR": str(folder)})
    assert ring.zero_copy == 10


def tmpdir_emptied(make):
    dataset, seen = Patterns(40), []
    for batch in make(dataset, 2):
        seen += dataset.check(batch)
        shutil.rmtree(tempfile.gettempdir(), ignore_errors=True)
        os.makedirs(tempfile.gettempdir(), exist_ok=True)
    return seen


def test_tmpdir_emptied_mid_epoch(tmp_path):
    ring, stock = run_fresh(outcomes, tmpdir_emptied, env={"TMPDIR": str(tmp_path)})
    assert ring == list(range(40))
    assert stock


def without_memfd(error):
    hosts.deny("memfd_create", error=error)
    warnings.simplefilter("ignore")
    return outcomes(large_epoch), os.listdir(tempfile.gettempdir())


def test_memfd_denied_and_an_8_mib_dev_shm():
    (ring, stock), _ = run_fresh(without_memfd, errno.EPERM, wrapper=hosts.with_dev_shm("size=8m"))
    assert ring.streamed == 10
    assert stock


@pytest.mark.needs("memfd")
def test_no_memfd_and_no_dev_shm_leaves_no_file_in_the_temp_folder(tmp_path):
    (ring, _), left = run_fresh(
        without_memfd, errno.ENOSYS, wrapper=hosts.with_dev_shm("ro"), env={"TMPDIR": str(tmp_path)}
    )
    assert (ring.zero_copy, left) == (10, [])


def on_an_old_kernel():
    hosts.deny("fallocate", "madvise", "pidfd_open", error=errno.ENOSYS)
    return large_epoch(functools.partial(make_loader, num_workers=2))


@pytest.mark.needs("memfd")
def test_no_fallocate_hole_punching_prefaulting_or_pidfd():
    # There, a batch that stayed in the arena would hold all of its memory.
    assert run_fresh(on_an_old_kernel).copied == 10


def under_a_limit(name, room):
    hosts.limit(name, room + (procfs.status("VmSize") * KiB if name == "AS" else 0))
    warnings.simplefilter("ignore")
    seen = large_epoch(functools.partial(make_loader, num_workers=2))
    with pytest.raises(SegmentError) as raised:
        iter(make_loader([1], num_workers=2, ring_bytes="600MiB"))
    return seen, str(raised.value)


@pytest.mark.needs("/proc")
def test_address_space_limited_to_1_gib_above_current_use():
    seen, refusal = run_fresh(under_a_limit, "AS", 1024 * MiB)
    assert seen.zero_copy == 10
    assert "ulimit -v" in refusal


@pytest.mark.parametrize("limit", [64 * KiB, 30 * MiB])
def test_a_low_file_size_limit(limit):
    seen, refusal = run_fresh(under_a_limit, "FSIZE", limit)
    assert seen.batches == 10
    assert seen.streamed > 0
    assert f"(ulimit -f) is {limit} bytes" in refusal


def spawned(method, tensors):
    """Both workers add up the whole dataset, and say which files it lies in."""
    hosts.limit("NOFILE", 1024)
    parts = [pattern(i, 64 * MiB // tensors) for i in range(tensors)]
    dataset = Items(functools.partial(weigh, TensorDataset(*parts)), 2)
    reports = list(make_loader(dataset, None, num_workers=2, multiprocessing_context=method))
    assert [total for total, *_ in reports] == [sum(int(part.max()) for part in parts)] * 2
    return [weigh(TensorDataset(*parts), 0), *reports]


def weigh(dataset, index):
    total = sum(int(tensor.max()) for tensor in dataset.tensors)
    starts, inodes = [tensor.data_ptr() for tensor in dataset.tensors], set()
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *_ in map(str.split, maps):
            start, end = (int(address, 16) for address in span.split("-"))
            if any(start <= address < end for address in starts):
                inodes.add(int(inode))
    return total, inodes, len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(
    ("method", "tensors"), [("spawn", 1500), ("forkserver", 1500), ("spawn", 1)]
)
@pytest.mark.needs("memfd")
def test_a_dataset_reaches_spawned_workers_through_one_segment(method, tensors):
    reports = run_fresh(spawned, method, tensors, wrapper=hosts.with_dev_shm("size=16m"))
    inodes = set.union(*(inodes for _, inodes, _ in reports))
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        assert 0 not in inodes, "the trainer has kept a copy"
    assert len(inodes - {0}) == 1
    assert max(descriptors for *_, descriptors in reports) < 42


def spawned_with_no_room():
    hosts.limit("FSIZE", 512 * KiB)
    tensor = pattern(0, 4 * MiB).view(4, -1)
    with pytest.warns(RuntimeWarning, match="its own copy of some of the dataset.*ulimit -f"):
        batches = iter(make_loader(tensor, 4, num_workers=1, multiprocessing_context="spawn"))
    return torch.equal(next(batches), tensor)


def test_a_dataset_with_no_room_for_its_segment_is_copied():
    assert run_fresh(spawned_with_no_room)
