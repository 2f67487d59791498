"""SharedList: a list to its reader, and one piece of memory to its workers."""

import collections.abc
import copy
import gc
import io
import multiprocessing
import pickle
import pickletools
import resource
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import procfs
from support.data import MiB, assert_same
from support.fresh import run_fresh
from support.hosts import with_dev_shm
from torch.utils.data import DataLoader

from shmloader import SegmentError, SerializationError, SharedList, make_loader


def record(number):
    return {"file": f"{number:07}.jpg", "boxes": [[number, 1.5]] * 3, "text": "x" * 1000}


def records(count=3000):
    return map(record, range(count))


BOUNDS = st.none() | st.integers(-12, 12) | st.integers()
SLICES = st.builds(slice, BOUNDS, BOUNDS, BOUNDS.filter(lambda step: step != 0))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.none(), max_size=9), st.lists(SLICES, max_size=3))
def test_it_indexes_and_slices_as_a_list_does(items, slices):
    shared = SharedList(iter(items))
    for which in slices:
        items, shared = items[which], shared[which]
    assert type(shared) is SharedList and shared == items and items == shared
    assert (list(shared), list(reversed(shared))) == (items, items[::-1])
    assert [shared[index] for index in range(-len(items), len(items))] == items * 2
    for index in (len(items), -len(items) - 1, 1 << 70):
        with pytest.raises(IndexError):
            shared[index]


def test_it_is_a_read_only_sequence():
    shared = SharedList[str]("abca")
    assert isinstance(shared, collections.abc.Sequence)
    assert (shared.index("c"), shared.count("a"), "b" in shared) == (2, 2, True)
    assert shared[np.int64(1)] == shared[torch.tensor(1)] == "b"
    assert repr(SharedList(range(1234))) == "<SharedList of 1,234 items>"
    with pytest.raises(TypeError):
        shared["a"]
    with pytest.raises(TypeError):
        shared[0] = "z"


def test_each_read_is_a_new_and_whole_object():
    image = torch.rand(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    item = [
        *(
            image,
            torch.rand(9, 9)[:, 2],
            torch.tensor(3),
            torch.empty(0, 2),
            torch.eye(2).to_sparse(),
        ),
        *(
            torch.rand(2).bfloat16(),
            torch.rand(2, dtype=torch.cfloat).conj(),
            torch.ones(2).expand(3, 2),
        ),
        *(torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))),
        *(np.arange(600.0), np.arange(6).reshape(2, 3).T, np.array([{}, None]), bytearray(b"ab")),
    ]
    shared = SharedList([item])
    first = shared[0]
    assert_same(first, item)
    assert first[0].stride() == image.stride()
    first[0].zero_().resize_(1000), first[10].fill(0), first[-1].clear(), first.clear()
    assert_same(shared[0], item)


def test_a_row_does_not_bring_its_whole_tensor():
    before = procfs.segment_files()
    rows = SharedList(table := torch.rand(2000, 256))
    assert torch.equal(rows[-1], table[-1])
    assert procfs.allocated_bytes(set(procfs.segment_files()) - set(before)) < 3 * MiB


def test_items_are_not_held_while_it_is_built():
    alive = weakref.WeakSet()

    class Item:
        def __init__(self, number):
            self.number = number
            assert len(alive) <= 1

    def items():
        for number in range(100):
            alive.add(item := Item(number))
            yield item

    shared = SharedList(items())
    assert type(shared[99]) is Item and shared[99].number == 99


def built_and_dropped():
    before = procfs.footprint()
    tail = SharedList(records())[-2:]
    during = procfs.footprint()
    assert tail == [record(2998), record(2999)]
    del tail
    small = [SharedList(range(100)) for _ in range(2000)]
    return before, during, procfs.footprint(), len(small)


def test_its_memory_goes_with_the_last_slice_and_a_small_one_takes_no_descriptor():
    before, during, after, _ = run_fresh(built_and_dropped)
    assert during["descriptors"] - before["descriptors"] == during["segment mappings"] == 1
    assert after == before


class Annotations(torch.utils.data.Dataset):
    def __init__(self):
        self.records = SharedList(records())
        self.head = self.records[:4]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        assert self.records[-index] == record(-index % 3000)
        sizes = [end - start for start, end in procfs.segment_mappings()]
        return self.head[index], sum(3 * MiB <= size < 4 * MiB for size in sizes)


def read_in_workers(method, transport):
    loader = make_loader(
        Annotations(), None, num_workers=1, multiprocessing_context=method, transport=transport
    )
    return list(loader)


@pytest.mark.needs("memfd")
def test_workers_map_it_once_with_no_dev_shm(start_method):
    got = run_fresh(read_in_workers, start_method, "ring", wrapper=with_dev_shm("ro"))
    assert got == [[record(index), 1] for index in range(4)]


def test_stocks_workers_map_it_too():
    assert read_in_workers("spawn", "stock") == [[record(index), 1] for index in range(4)]


def test_it_crosses_a_queue_and_a_batch_by_value():
    shared = SharedList(records())[:2]
    reader, writer = multiprocessing.Pipe()
    writer.send(shared)
    assert reader.recv() == shared
    for make in (make_loader, DataLoader):
        assert list(make([0], num_workers=1, collate_fn=lambda _: shared)) == [shared]


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [lambda it: pickle.loads(pickle.dumps(it)), copy.deepcopy, saved_and_loaded]
)
def test_a_dataset_is_copied_by_value(clone):
    cloned = clone(Annotations())
    gc.collect()
    assert type(cloned.records) is SharedList and cloned.records == list(records())


def test_a_small_one_is_stored_as_its_items():
    stored = b"cshmloader\nSharedList\n((lI1\naVtwo\natR."
    assert pickletools.optimize(pickle.dumps(SharedList([1, "two"]), 0)) == stored
    assert pickle.loads(stored) == [1, "two"]


class Counted:
    loads = 0

    def __reduce__(self):
        return Counted.load, ()

    @staticmethod
    def load():
        Counted.loads += 1


@pytest.mark.parametrize("protocol", range(6))
def test_a_large_one_is_stored_as_its_bytes(protocol):
    items = [*records(), Counted()]
    before = Counted.loads
    loaded = pickle.loads(pickle.dumps(SharedList(items), protocol))
    assert Counted.loads == before and loaded == [*items[:-1], None]


@pytest.mark.parametrize("which", [slice(1500, None), slice(None, None, -1), slice(5, None, 2)])
def test_a_large_slice_is_stored_with_only_its_own_items(which):
    items = list(records())
    stored = pickle.dumps(SharedList(items)[which], 5)
    assert pickle.loads(stored) == items[which] and len(stored) < 1150 * len(items[which])
    assert pickle.loads(pickle.dumps(SharedList([bytes(MiB)] * 2)[1 :: 1 << 70])) == [bytes(MiB)]


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="needs torch 2.5")
def test_allowing_the_class_does_not_let_torch_load_items_that_it_has_not_checked():
    def load(shared):
        torch.save(shared, file := io.BytesIO())
        with torch.serialization.safe_globals([SharedList]):
            return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    assert load(SharedList(records(3))) == list(records(3))
    with pytest.raises(pickle.UnpicklingError, match="loads"):
        load(SharedList(records()))
    state = SharedList(records()).__reduce_ex__(4)[2]
    for place, value, why in [(0, 2, "a later"), (1, None, "corrupt"), (2, b"", "corrupt")]:
        with pytest.raises(pickle.UnpicklingError, match=why):
            SharedList.__new__(SharedList).__setstate__(
                (*state[:place], value, *state[place + 1 :])
            )


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(SerializationError, match=r"item 2 in a SharedList: .*generator"):
        SharedList([0, 1, (n for n in ())])


def too_large():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MiB, 2 * MiB))
    with pytest.raises(SegmentError) as raised:
        SharedList(records())
    return str(raised.value)


def test_a_list_that_does_not_fit_is_an_error():
    assert "cannot grow a SharedList to 2 MiB: the file size limit" in run_fresh(too_large)
