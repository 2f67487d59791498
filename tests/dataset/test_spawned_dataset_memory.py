"""What a dataset costs when workers do not fork, and when that memory is given back."""

import gc
import multiprocessing
import os
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import hosts, procfs
from support.data import KiB, MiB, pattern
from support.fresh import run_fresh
from support.remote import Asker, Remote

from shmloader import make_loader
from shmloader._dataset.storages import SharedStorages

needs_the_swap = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a storage"
)


def segment_bytes(*pids):
    """The memory in all the segments that these processes have open."""
    files = {os.stat(file).st_ino: file for pid in pids for file in procfs.segment_files(pid)}
    return procfs.allocated_bytes(files.values())


def move(*tensors):
    """As the start of a worker does. The result stands for that worker."""
    storages = SharedStorages()
    storages.share([tensor.untyped_storage() for tensor in tensors], list(tensors))
    return storages


def heap_bytes():
    return procfs.status("RssAnon") * KiB


def moved_once():
    array = np.ones(40 * MiB, np.uint8)
    source, whole = weakref.ref(array), torch.from_numpy(array)
    del array
    dataset = Remote(own=torch.ones(40 * MiB, dtype=torch.uint8), part=whole[MiB:])
    dataset.own[:9].numpy()
    other_split, before = whole[:MiB], heap_bytes()
    del whole
    addresses = set()
    for _ in range(2):
        ask = Asker(dataset, "forkserver", workers=1)
        assert ask.first("int(own.max() + part.min())") == 2
        addresses.add((dataset.own.data_ptr(), dataset.part.data_ptr()))
        assert 80 * MiB <= segment_bytes("self") < 82 * MiB
        del ask
    assert (len(addresses), source()) == (1, None)
    assert before - heap_bytes() > 75 * MiB
    del dataset
    assert segment_bytes("self") == 40 * MiB
    del other_split
    return procfs.segment_files(), procfs.segment_mappings()


@needs_the_swap
def test_tensors_move_once_and_their_segments_go_with_them():
    assert run_fresh(moved_once) == ([], [])


def splits_move():
    wholes = torch.ones(10 * MiB), torch.from_numpy(np.ones(10 * MiB, np.float32))
    training, _validation = zip(*[(whole[MiB:], whole[:MiB]) for whole in wholes], strict=True)
    before = heap_bytes()
    move(*training)
    return before - heap_bytes()


@needs_the_swap
def test_the_other_split_of_a_tensor_does_not_keep_its_old_memory():
    assert run_fresh(splits_move) > 75 * MiB


def freed_among_others():
    sizes = [100, MiB + 4, 36, 2 * MiB, *[1000] * 2000, MiB, 8]
    tensors = {index: pattern(index, size) for index, size in enumerate(sizes)}
    workers = move(*tensors.values())
    full = segment_bytes("self")
    assert full < sum(sizes) + os.sysconf("SC_PAGESIZE") * len(sizes)
    for index in list(tensors):
        if index not in (0, 2, 1000, len(sizes) - 1):
            del tensors[index]
    assert segment_bytes("self") == full
    del workers
    assert segment_bytes("self") <= 5 * os.sysconf("SC_PAGESIZE")

    # A dataset that grows a little for each epoch.
    for index in range(len(sizes), len(sizes) + 300):
        sizes.append(4000)
        tensors[index] = pattern(index, 4000)
        move(tensors[index])
    # The first file was full.
    assert len(procfs.segment_files()) == 2
    return all(torch.equal(tensor, pattern(i, sizes[i])) for i, tensor in tensors.items())


@needs_the_swap
@pytest.mark.needs("copy-on-write segments")
def test_a_freed_tensor_gives_back_its_pages_once_no_worker_has_it():
    assert run_fresh(freed_among_others)


def batches_as_a_dataset():
    batches = list(make_loader([pattern(i, MiB) for i in range(4)], 2, num_workers=1))
    assert all(map(procfs.in_segment, batches))
    move(batches[0], *batches[1])
    assert torch.equal(batches[1][1], pattern(3, MiB))
    return len(procfs.segment_mappings()), segment_bytes("self")


@needs_the_swap
def test_a_batch_that_is_moved_lets_go_of_its_arena():
    assert run_fresh(batches_as_a_dataset) == (1, 4 * MiB)


def exported_and_moved():
    batches = list(make_loader([pattern(i, MiB) for i in range(4)], 2, num_workers=1))
    arrays = [np.from_dlpack(batches[0]), np.from_dlpack(batches[1][1])]
    move(*batches)
    return [arrays[0][1].tobytes(), arrays[1].tobytes()] == [
        pattern(index, MiB).numpy().tobytes() for index in (1, 3)
    ]


def test_a_batch_that_is_moved_keeps_its_old_memory_under_an_export():
    assert run_fresh(exported_and_moved)


def across_a_fork():
    tensors = {index: pattern(index, MiB) for index in range(3)}
    move(*tensors.values())
    ours, theirs = multiprocessing.Pipe()

    def child():
        del tensors[0]
        move(own := pattern(8, MiB))
        theirs.send(None)
        theirs.recv()
        theirs.send(torch.equal(tensors[1], pattern(1, MiB)) and torch.equal(own, pattern(8, MiB)))

    process = multiprocessing.Process(target=child)
    process.start()
    ours.recv()
    del tensors[1]
    move(later := pattern(9, MiB))
    ours.send(None)
    assert ours.recv()
    process.join()
    assert torch.equal(tensors[0], pattern(0, MiB))
    assert torch.equal(later, pattern(9, MiB))
    move(pattern(0, 16 * MiB))
    return segment_bytes("self")


@needs_the_swap
def test_a_forked_child_keeps_what_the_trainer_frees_and_harms_nothing():
    assert run_fresh(across_a_fork) == 3 * MiB


def without_holes():
    hosts.deny("madvise")
    large, small = pattern(0, 16 * MiB), pattern(1, MiB)
    move(large, small)
    del large
    return segment_bytes("self")


@needs_the_swap
def test_a_large_tensor_is_given_back_where_holes_cannot_be_punched():
    assert run_fresh(without_holes) == MiB


def files_for_many_small_tensors():
    hosts.limit("FSIZE", MiB)
    tensors = [pattern(index, 16 << 10) for index in range(400)]
    return move(*tensors).refusal, len(procfs.segment_files())


@needs_the_swap
def test_small_tensors_share_files_under_a_file_size_limit():
    assert run_fresh(files_for_many_small_tensors) == ("", 7)


def under_a_file_size_limit():
    hosts.limit("FSIZE", 3 * MiB)
    tensors = [pattern(index, MiB) for index in range(8)]
    return move(*tensors).refusal, segment_bytes("self")


@needs_the_swap
def test_tensors_that_each_fit_the_file_size_limit_are_shared():
    assert run_fresh(under_a_file_size_limit) == ("", 8 * MiB)


class Converted:
    """Travels as 40 MiB of array and 40 of tensor, of which the worker keeps two bytes."""

    made = ()

    def __getstate__(self):
        state = np.ones(40 * MiB, np.uint8), torch.ones(40 * MiB, dtype=torch.uint8)
        Converted.made += tuple(map(weakref.ref, state))
        return state

    def __setstate__(self, state):
        self.values = [int(part[-1]) for part in state]
        self.held_while_loading = segment_bytes("self")


def arrays(workers):
    gc.disable()
    multiprocessing.set_forkserver_preload(["torch"])
    dataset = Remote(table=np.ones(40 * MiB, np.uint8), blank=np.zeros(40 * MiB, np.uint8))
    dataset.converted = Converted()
    ForkingPickler.dumps(torch.ones(0))  # In torch 2.4, the first such pickle imports SymPy.
    before = heap_bytes()
    ask = Asker(dataset, "forkserver", workers)
    seen = ask.each("converted.values, converted.held_while_loading, int(table.min())")
    snapshot = 40 * MiB if workers >= 6 else 0
    for values, held_while_loading, least in seen:
        assert (values, least) == ([1, 1], 1)
        assert held_while_loading < snapshot + 2 * MiB * workers
    assert [made() for made in Converted.made] == [None] * 2 * workers
    assert heap_bytes() - before < 20 * MiB
    assert segment_bytes("self") < workers * MiB
    ask.first("table[:9].fill(2)")
    assert ask.each("int(table[0])") == [2] + [1] * (workers - 1)
    pids = [child.pid for child in multiprocessing.active_children()]
    return segment_bytes(*pids) // (10 * MiB) * 10


@pytest.mark.parametrize(("workers", "shared_mib"), [(2, 0), (6, 40)])
@pytest.mark.needs("copy-on-write segments")
def test_only_arrays_that_the_trainer_keeps_stay_in_a_segment(workers, shared_mib):
    assert run_fresh(arrays, workers) == shared_mib
