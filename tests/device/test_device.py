"""device=, against the fake. Its batches are CPU tensors, which are written late."""

import collections.abc
import contextlib
import dataclasses
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import time
import weakref

import numpy as np
import pytest
import torch
from support import procfs
from support.data import Items, KiB, MiB, Patterns, assert_same, pattern
from support.faults import Faults
from support.fresh import wait_for
from support.pinning import pretend_accelerator
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset

import shmloader
from shmloader import RingContext, ShmLoaderError, make_loader
from shmloader._device import runtime, transfer
from shmloader._worker import pacing

SAMPLE = 256 * KiB


def on_device(dataset, batch_size=2, **options):
    return make_loader(dataset, batch_size, **{"num_workers": 2, "device": "cpu"} | options)


def train(fake, batches, check, seen=None):
    """Each step is only queued. Meanwhile the workers use any block that has been let go."""
    seen = [] if seen is None else seen
    for batch in batches:
        fake.enqueue(functools.partial(lambda it: seen.extend(check(it)), batch))
        time.sleep(0.004)
    fake.synchronize()
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True},
        {"num_workers": 0},
        {"transport": "stock", "persistent_workers": True},
        {"ring_bytes": "1MiB"},
        {"num_workers": 1, "prefetch_factor": 1},
    ],
    ids=str,
)
def test_every_batch_is_right_however_late_it_is_read(fake, options):
    dataset = Patterns(60, SAMPLE)
    loader = on_device(dataset, **options)
    for _ in range(2):
        assert train(fake, loader, dataset.check) == list(range(60))


def test_staging_needs_no_compiled_module(fake, monkeypatch):
    monkeypatch.setattr(transfer, "_memmove_all", transfer._memmove_each)
    dataset = Patterns(12, SAMPLE)
    assert train(fake, on_device(dataset, transport="stock"), dataset.check) == list(range(12))


def test_the_cpu_copies_each_byte_once(fake):
    dataset = Patterns(200, SAMPLE)
    train(fake, on_device(dataset), dataset.check)
    assert fake.staged_bytes // SAMPLE == 200


def test_the_fake_catches_a_source_that_is_let_go_too_early(fake, monkeypatch):
    monkeypatch.setattr(fake, "query", lambda event: True)
    dataset = Patterns(60, SAMPLE)
    firsts = train(fake, on_device(dataset), lambda batch: batch[0][:, 0].tolist())
    assert len(firsts) == 60 and firsts != [int(dataset[index][0][0]) for index in range(60)]
    fake.faults.clear()


def test_the_copy_is_one_batch_ahead_and_three_batches_are_the_most(fake):
    drawn, sizes, ahead = [], [], []
    sampler = (drawn.append(index) or index for index in range(40))
    loader = on_device(Items(lambda index: pattern(index, SAMPLE), 40), None, sampler=sampler)
    for number, batch in enumerate(loader):
        assert len(drawn) == min(number + 5, 40)  # As on stock.
        fake.enqueue(batch.sum)
        sizes.append(fake.device_bytes() // SAMPLE)
        ahead.append(len(fake.copied) - number - 1)
        time.sleep(0.02)
    assert (max(sizes), max(ahead)) == (3, 1) and sum(ahead) > 20


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("taken", [None, 4], ids=["whole", "broken off"])
def test_three_batches_are_the_most_between_epochs_too(fake, persistent, taken):
    dataset, sizes = Items(lambda index: pattern(index, SAMPLE), 6), []
    loader = on_device(dataset, None, persistent_workers=persistent)
    for _ in range(3):
        batches = iter(loader)
        time.sleep(0.05)  # So that a second batch is there to be copied ahead of the first step.
        for batch in itertools.islice(batches, taken):
            fake.enqueue(batch.sum)
            sizes.append(fake.device_bytes() // SAMPLE)
        del batches
    assert max(sizes) <= 3


def test_the_end_of_an_epoch_waits_for_no_step(fake):
    """A step may never end, as when it waits for a rank that has died."""
    ran = []
    for batch in on_device(range(3), None, collate_fn=torch.tensor):
        fake.enqueue(functools.partial(ran.append, batch))
    assert len(ran) == 1


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tensor: torch.Tensor
    name: str


class Pinnable:
    def __init__(self, tensor):
        self.tensor = tensor

    def pin_memory(self):
        raise AssertionError("pin_memory has no effect beside device")


class Movable(Pinnable):
    def pin_memory(self):
        self.tensor = self.tensor.pin_memory()

    def to(self, device):
        self.tensor = self.tensor.to(device)


def everything(index):
    torch.manual_seed(index)
    base, small = torch.rand(200, 300), torch.arange(12)
    return {
        "aliases": (base, base[3:50].T, base, small[1:], small.view(torch.uint8)[3:]),
        "layouts": [
            torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
            torch.ones(3).expand(2, 3),
        ],
        "kinds": [
            torch.tensor(True),
            torch.rand(3).half(),
            torch.empty(0, 4),
            torch.rand(3, requires_grad=True),
        ],
        "containers": [
            Pair(small + 1, 2),
            collections.OrderedDict(a=small + 2),
            collections.deque([small + 3]),
        ],
        "objects": [
            Frozen(small + 4, "a"),
            Pinnable(small + 5),
            Movable(small + 6),
            collections.UserDict(a=small + 7),
        ],
        "packed": pack_sequence([torch.ones(2), torch.ones(1)]),
        "others": [np.arange(3), "text", None, range(3), 1.5],
    }


def tensors_of(batch):
    frozen, pinnable, movable, mapping = batch["objects"]
    pair, ordered, deque = batch["containers"]
    found = [
        *batch["aliases"],
        *batch["layouts"],
        *batch["kinds"],
        pair.left,
        ordered["a"],
        deque[0],
    ]
    return [
        *found,
        frozen.tensor,
        pinnable.tensor,
        movable.tensor,
        mapping["a"],
        batch["packed"].data,
    ]


def assert_like(got, expected):
    for name in ("containers", "objects", "others"):
        assert list(map(type, got[name])) == list(map(type, expected[name]))
    layouts = [
        [(it.dtype, it.shape, it.stride(), it.requires_grad) for it in tensors_of(batch)]
        for batch in (got, expected)
    ]
    assert layouts[0] == layouts[1]
    base, view, again, *_ = got["aliases"]
    assert again is base and view.untyped_storage() is base.untyped_storage()
    assert view.storage_offset() == 900 and got["packed"].batch_sizes.is_cpu


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"transport": "stock"}], ids=str)
def test_types_shapes_strides_and_aliasing_are_kept(fake, options):
    [got] = on_device(Items(everything, 1), 1, collate_fn=max, **options)
    fake.synchronize()
    assert_like(got, expected := everything(0))
    assert_same(tensors_of(got), tensors_of(expected))
    assert all(fake.holds(it) for it in tensors_of(got) if it.numel())
    storages = {it.untyped_storage().data_ptr() for it in tensors_of(got)[5:]}
    assert len(storages) == len(tensors_of(got)[5:])


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"transport": "stock"}], ids=str)
def test_pin_memory_has_no_effect_beside_device(fake, options, monkeypatch):
    pinned = pretend_accelerator(monkeypatch.setattr)
    dataset = Patterns(4, SAMPLE)
    assert train(fake, on_device(dataset, pin_memory=True, **options), dataset.check)
    assert pinned == []


@pytest.mark.parametrize(
    ("small", "copied", "splits"), [(4, [SAMPLE, 8, 8, 8, 8, 1], 0), (5, [SAMPLE, 40, 1], 1)]
)
def test_large_copies_come_first_and_only_many_small_ones_are_joined(fake, small, copied, splits):
    expected = [*(torch.rand(1, 2) for _ in range(small)), torch.tensor(True), pattern(0, SAMPLE)]
    [got] = on_device([expected], 1, collate_fn=max, num_workers=0)
    fake.synchronize()
    assert_same(got, expected)
    assert (fake.copied, fake.splits, fake.entries) == (copied, splits, 1)


def test_a_batch_that_holds_itself_or_no_tensor(fake):
    names, looped = ["a", "b"], [torch.ones(2)]
    looped.append(looped)
    [got, again] = on_device([(names, looped), names], 1, collate_fn=max, num_workers=0)
    assert got[0] is again is names and fake.holds(got[1][0]) and got[1][1] is looped


class Lazy(collections.abc.Mapping):
    """Makes a new tensor at each read, whose id may be that of an earlier one."""

    def __getitem__(self, key):
        return torch.full((4, 8), key)[:, ::4]

    def __iter__(self):
        return iter(range(20))

    def __len__(self):
        return 20


class Wrapper(collections.UserDict):
    __slots__ = ("data",)

    def __copy__(self):
        clone = Wrapper()
        clone.data = self.data
        return clone


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Locked(dict):
    def __setitem__(self, key, value):
        raise TypeError("this dict is frozen")


def test_a_mapping_that_makes_its_values_as_it_is_read(fake):
    [got] = on_device([Lazy()], 1, collate_fn=max, num_workers=0)
    fake.synchronize()
    assert_same(dict(got), dict(Lazy()))
    assert all(map(fake.holds, got.values()))


def test_a_frozen_mapping_moves_and_a_wrappers_original_is_left_alone():
    kept = [Wrapper(a=torch.ones(1)), Locked(a=torch.ones(1)), AttrDict(a=torch.ones(1))]
    [got] = make_loader([kept], collate_fn=max, device="meta")
    assert [(type(it), it["a"].is_meta) for it in got] == [(type(it), True) for it in kept]
    assert all(it["a"].is_cpu for it in kept)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_attribute_dict_moves_and_goes_with_its_last_reference(workers):
    dataset = [AttrDict(a=torch.ones(1))]
    [got] = make_loader(dataset, collate_fn=max, num_workers=workers, device="meta")
    assert got.a is got["a"] and got.a.is_meta
    moved = weakref.ref(got.a)
    del got
    assert moved() is None


def test_overlapping_windows_do_not_bring_the_gaps_between_their_rows(fake):
    text = torch.arange(8 * 100_000).view(8, -1)
    expected = [text[:, 5:133], text[:, 6:134]]
    [got] = on_device([expected], 1, collate_fn=max, num_workers=0)
    fake.synchronize()
    assert_same(got, expected)
    assert fake.staged_bytes == 2 * 8 * 128 * 8


@pytest.mark.parametrize("workers", [0, 1])
def test_install_leaves_a_loader_inside_a_worker_on_the_cpu(workers):
    shmloader.install(device="meta")
    try:
        dataset = Items(lambda _: str(next(iter(DataLoader([1], num_workers=workers))).device), 1)
        assert list(DataLoader(dataset, None, num_workers=1)) == ["cpu"]
    finally:
        shmloader.uninstall()


def through_make_loader(dataset, **options):
    return make_loader(dataset, device="meta", **options)


def through_a_context(dataset, **options):
    context = pickle.loads(pickle.dumps(RingContext(device=torch.device("meta"))))
    return DataLoader(dataset, multiprocessing_context=context, **options)


def through_install(dataset, **options):
    shmloader.install(device="meta")
    return DataLoader(dataset, **options)


@pytest.mark.parametrize("transport", ["", "stock"])
@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (through_make_loader, 0),
        (through_make_loader, 1),
        (through_a_context, 1),
        (through_install, 0),
        (through_install, 1),
    ],
)
def test_a_device_with_no_streams(make, workers, transport, monkeypatch):
    monkeypatch.setenv("SHMLOADER_TRANSPORT", transport)
    kept = everything(0)
    try:
        [got] = make([kept], collate_fn=max, num_workers=workers)
    finally:
        shmloader.uninstall()
    assert_like(got, kept)
    assert all(it.is_meta for it in tensors_of(got)) and all(it.is_cpu for it in tensors_of(kept))
    assert_same(got["others"], kept["others"])


def test_a_device_that_does_not_exist():
    with pytest.raises(ValueError, match=r"device must be such as 'cuda'.* but got 'gpu'"):
        make_loader([1], device="gpu")
    with pytest.raises((ValueError, ShmLoaderError), match="device 'cuda:99'"):
        list(make_loader([1], device="cuda:99"))
    with pytest.raises(ShmLoaderError, match="cannot put batches on device 'xla'"):
        list(make_loader([1], num_workers=1, device="xla"))


def test_the_device_is_not_touched_before_the_first_batch(monkeypatch):
    opened = []
    monkeypatch.setattr(
        runtime, "open_device", lambda name: opened.append(name) or (torch.device(name), None)
    )
    batches = iter(make_loader(range(2), num_workers=1, device="cpu"))
    assert opened == []
    assert (list(batches), opened) == ([0, 1], ["cpu"])


@pytest.mark.parametrize("persistent", [False, True])
def test_an_early_break(fake, persistent):
    dataset = Patterns(40, SAMPLE)
    loader = on_device(dataset, persistent_workers=persistent)
    for _ in range(3):
        for batch in itertools.islice(loader, 5):
            fake.enqueue(functools.partial(dataset.check, batch))
    assert train(fake, loader, dataset.check) == list(range(40))
    del loader
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("call", ["wait", "pinned", "on_our_stream", "copy", "record", "hand_over"])
def test_ctrl_c_loses_no_batch(fake, call, monkeypatch):
    usual, count = getattr(fake, call), itertools.count(1)

    def interrupted(*args):
        result = usual(*args)
        if next(count) in (4, 9, 10):
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(fake, call, interrupted)
    dataset, seen = Patterns(40, SAMPLE), []
    batches = iter(on_device(dataset))
    while len(seen) < 40:
        with contextlib.suppress(KeyboardInterrupt):
            train(fake, batches, dataset.check, seen)
    assert seen == list(range(40)) and next(count) > 10


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterator_that_is_dropped_during_a_graph_capture(fake, workers):
    dataset, seen = Patterns(40, SAMPLE), []
    batches = iter(on_device(dataset, num_workers=workers))
    for batch in itertools.islice(batches, 5):
        fake.enqueue(functools.partial(lambda it: seen.extend(dataset.check(it)), batch))
    fake.captures = True
    del batches
    gc.collect()
    fake.captures = False
    assert not multiprocessing.active_children()
    assert train(fake, on_device(dataset), dataset.check, seen) == [*range(10), *range(40)]


def test_restarts_and_errors(fake, tmp_path):
    faults, checker = (
        Faults(tmp_path, {9: ["kill"], 20: ["segfault"], 30: ["raise"]}),
        Patterns(40, SAMPLE),
    )
    batches, seen = iter(on_device(Items(lambda i: checker[faults.at(i)], 40), max_restarts=2)), []
    with pytest.raises(ValueError, match="corrupt file"):
        train(fake, batches, checker.check, seen)
    assert train(fake, batches, checker.check, seen) == [*range(30), *range(32, 40)]


def test_a_stream_and_batches_out_of_order(fake):
    dataset = Patterns(20, SAMPLE)

    class Stream(IterableDataset):
        def __iter__(self):
            return (dataset[n] for n in range(8 + 12 * torch.utils.data.get_worker_info().id))

    assert sorted(train(fake, on_device(Stream()), dataset.check)) == sorted(
        [*range(8), *range(20)]
    )
    if torch.__version__ >= "2.6":
        assert sorted(train(fake, on_device(dataset, in_order=False), dataset.check)) == list(
            range(20)
        )


def test_an_arena_that_grows_and_shrinks(fake, monkeypatch):
    # The reserve grows with the trainer, whose size here depends on the tests that ran before.
    monkeypatch.setattr(pacing, "_RESERVE_FRACTION", 1000)
    sizes = [*(SAMPLE + 20 * KiB * n for n in range(20)), *[16 * MiB] * 6, *[SAMPLE] * 60]

    def check(batch):
        assert torch.equal(batch[0], pattern(batch[1], sizes[batch[1]]))
        return [batch[1]]

    dataset = Items(lambda n: (pattern(n, sizes[n]), n), len(sizes))
    batches, before = iter(on_device(dataset, None)), procfs.segment_files()
    assert train(fake, itertools.islice(batches, 84), check) == list(range(84))
    wait_for(lambda: procfs.allocated_bytes(before) < 48 * MiB)


@pytest.mark.needs("memfd")
def test_a_fork(fake):
    dataset = Patterns(40, SAMPLE)
    batches = iter(on_device(dataset))
    seen = train(fake, itertools.islice(batches, 8), dataset.check)
    fake.enqueue(functools.partial(lambda it: seen.extend(dataset.check(it)), next(batches)))
    if not (child := os.fork()):
        del batches
        gc.collect()
        os._exit(len(fake.faults))
    assert os.waitpid(child, 0)[1] == 0
    assert train(fake, batches, dataset.check, seen) == list(range(40))
