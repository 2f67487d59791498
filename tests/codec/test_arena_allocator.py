"""A batch's own allocations are made in the arena, and still behave as private memory."""

import collections
import ctypes
import os
import random
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.data import Items, KiB, MiB, as_is, assert_same, pattern
from torch.utils.data import default_collate

import shmloader

SIZE = 300 * KiB
LENGTH = 8


def tensor(index):
    return pattern(index, SIZE)


def array(index):
    return np.arange(SIZE // 4, dtype=np.int32) + np.int32(index * 7919)


def in_segment(leaf):
    address = leaf.ctypes.data if isinstance(leaf, np.ndarray) else leaf.data_ptr()
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if " rw-s " in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def loader_of(make, length=LENGTH, **options):
    return shmloader.make_loader(
        Items(make, length), None, collate_fn=as_is, num_workers=1, **options
    )


def padded(index):
    batch = torch.zeros(4, SIZE // 16 + index)
    batch[:, : 100 * index] = index
    return batch


def padded_array(index):
    batch = np.zeros(SIZE // 4 + index, np.float32)
    batch[: 20_000 * (index % 3)] = index
    return batch


FRESH = {
    "zeros": padded,
    "np.zeros": padded_array,
    "pad_sequence": lambda i: torch.nn.utils.rnn.pad_sequence([tensor(i), tensor(i)[:9]]),
    "np.stack": lambda i: np.stack([array(i), array(-i)]),
    "a view": lambda i: tensor(i).view(300, -1).t(),
    "a view of an array": lambda i: array(i).reshape(300, -1).T,
    "a list": lambda i: [(tensor(i + n), {"label": torch.tensor(n)}) for n in range(5)],
    "several kinds": lambda i: (tensor(i), array(i), pattern(i, 3 * MiB), "text"),
    "beside a stack": lambda i: (tensor(i), default_collate([pattern(i, 32 * KiB)])),
}


@pytest.mark.parametrize("kind", FRESH)
@pytest.mark.needs("allocator hooks")
def test_all_batches_but_the_first_need_no_copy(kind):
    loader = loader_of(FRESH[kind])
    for index, batch in enumerate(loader):
        assert_same(batch, FRESH[kind](index))
    assert shmloader.stats(loader).zero_copy == LENGTH - 1


@pytest.mark.needs("allocator hooks")
def test_kept_batches_stay_whole_over_epochs(start_method):
    loader = loader_of(padded, persistent_workers=True, multiprocessing_context=start_method)
    assert_same([*loader, *loader], [padded(index) for index in range(LENGTH)] * 2)
    assert shmloader.stats(loader).zero_copy == 2 * LENGTH - 1


multiarray = (np.core if np.__version__ < "2" else np._core).multiarray
numpys_allocator = multiarray.get_handler_name


def test_the_trainers_allocators_are_left_alone():
    list(loader_of(FRESH["several kinds"]))
    assert numpys_allocator() == "default_allocator"
    assert not in_segment(tensor(0))


@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.needs("allocator hooks")
def test_a_worker_that_sends_no_fresh_array_keeps_numpys_allocator(fresh):
    table = array(0)
    *_, (_, name) = loader_of(lambda i: (array(i) if fresh else table[i:], numpys_allocator()))
    assert name == ("shmloader" if fresh else "default_allocator")


def install_own_allocator(_):
    """NumPy's default functions, under another name."""
    python = ctypes.PyDLL(None)
    python.PyCapsule_GetPointer.restype = ctypes.c_void_p
    python.PyCapsule_New.restype = ctypes.py_object
    api = (ctypes.c_void_p * 307).from_address(
        python.PyCapsule_GetPointer(ctypes.py_object(multiarray._ARRAY_API), None)
    )
    default = ctypes.PYFUNCTYPE(ctypes.py_object)(api[305])()
    address = python.PyCapsule_GetPointer(ctypes.py_object(default), b"mem_handler")
    install_own_allocator.handler = own = ctypes.create_string_buffer(
        b"mine\0" + ctypes.string_at(address, 168)[5:]
    )
    capsule = python.PyCapsule_New(own, b"mem_handler", None)
    ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(api[304])(capsule)


def test_a_numpy_allocator_of_the_users_is_kept():
    loader = loader_of(
        lambda i: (array(i), numpys_allocator()), worker_init_fn=install_own_allocator
    )
    assert_same(list(loader), [(array(index), "mine") for index in range(LENGTH)])


def spoil(get):
    if (leaf := get()) is not None:
        leaf[...] = -1


def spoiled_when_dropped(owner, get):
    weakref.finalize(owner, spoil, get)
    return owner


def strongly(leaf):
    return lambda: leaf


# Each makes a batch of `leaf`, and a function that still leads to its memory afterwards.
WAYS_BACK = {
    "tensor: itself": lambda leaf: (leaf, strongly(leaf)),
    "tensor: a weak reference": lambda leaf: (leaf, weakref.ref(leaf)),
    "tensor: its base": lambda leaf: (leaf[:], strongly(leaf)),
    "tensor: its base, weakly": lambda leaf: (leaf[:], weakref.ref(leaf)),
    "tensor: a view": lambda leaf: (leaf, strongly(leaf[:])),
    "tensor: another view": lambda leaf: (leaf[:], strongly(leaf[:])),
    "tensor: detach": lambda leaf: (leaf, strongly(leaf.detach())),
    "tensor: numpy": lambda leaf: (leaf, strongly(leaf.numpy())),
    "tensor: dlpack": lambda leaf: (leaf, strongly(torch.from_dlpack(leaf))),
    "tensor: its storage": lambda leaf: (
        leaf,
        lambda storage=leaf.untyped_storage(): torch.empty(0, dtype=torch.int32).set_(storage),  # noqa: B008
    ),
    "array: itself": lambda leaf: (leaf, strongly(leaf)),
    "array: a weak reference": lambda leaf: (leaf, weakref.ref(leaf)),
    "array: its base": lambda leaf: (leaf[:], strongly(leaf)),
    "array: its base, weakly": lambda leaf: (leaf[:], weakref.ref(leaf)),
    "array: a view": lambda leaf: (leaf, strongly(leaf[:])),
    "array: a tensor": lambda leaf: (leaf, strongly(torch.from_numpy(leaf))),
    "array: under a tensor": lambda leaf: (torch.from_numpy(leaf), strongly(leaf)),
}


@pytest.mark.parametrize("way", WAYS_BACK)
@pytest.mark.needs("allocator hooks")
def test_a_finaliser_cannot_spoil_a_batch_that_was_made_in_the_arena(way):
    """As in a pool that takes its buffers back when a batch is dropped."""
    fresh = tensor if way.startswith("tensor") else array

    def make(index):
        leaf = fresh(index)
        if index % 2 == 0:
            return leaf, None, None
        in_arena = in_segment(leaf)
        sent, get = WAYS_BACK[way](leaf)
        # One on each side, so that the order in which the three are dropped does not matter.
        return (
            spoiled_when_dropped(np.zeros(1), get),
            sent,
            spoiled_when_dropped(np.array(in_arena), get),
        )

    for index, (first, sent, in_arena) in enumerate(loader_of(make, 4)):
        assert_same(np.asarray(first if sent is None else sent), array(index))
        assert sent is None or in_arena


class Loan:
    def __init__(self, leaf, in_arena):
        self.leaf, self.in_arena, self.pid = leaf, in_arena, os.getpid()

    def __del__(self):
        if self.pid == os.getpid():
            self.leaf[...] = -1


@pytest.mark.parametrize("fresh", [tensor, array])
@pytest.mark.needs("allocator hooks")
def test_nor_can_the_finaliser_of_a_batch_of_the_users_class(fresh):
    def make(index):
        leaf = fresh(index)
        return Loan(leaf, in_segment(leaf)) if index else leaf

    _, loan = loader_of(make, 2)
    assert loan.in_arena
    assert_same(loan.leaf, fresh(1))


@pytest.mark.parametrize("fresh", [tensor, array])
@pytest.mark.needs("allocator hooks")
def test_a_cache_takes_one_batchs_room_at_most_and_keeps_its_values(fresh):
    cache = {}

    def make(index):
        if index not in cache:
            cache[index] = fresh(index)
        return cache[index] + 0, sum(map(in_segment, cache.values()))

    loader = loader_of(make, 20, persistent_workers=True)
    for epoch in range(2):
        for index, (leaf, in_arena) in enumerate(loader):
            assert_same(leaf, fresh(index))
            leaf[...] = -1
            assert in_arena == min(epoch + index, 1)


@pytest.mark.parametrize("fresh", [tensor, array])
@pytest.mark.needs("allocator hooks")
def test_a_child_of_the_worker_and_the_worker_do_not_see_each_others_writes(fresh):
    def make(index):
        leaf = fresh(index)
        if index != 2:
            return leaf, True
        in_arena, (ours, theirs) = in_segment(leaf), os.pipe()
        if (child := os.fork()) == 0:
            os.read(ours, 1)
            whole = bool((leaf == fresh(index)).all())
            leaf[...] = -1
            os._exit(not whole)
        leaf += 1
        os.write(theirs, b"!")
        status = os.waitpid(child, 0)[1]
        return leaf, in_arena and status == 0

    expected = [(fresh(index) + (index == 2), True) for index in range(LENGTH)]
    assert_same(list(loader_of(make)), expected)


@pytest.mark.parametrize("ring_bytes", [None, 4 * SIZE])
@pytest.mark.parametrize("fresh", [tensor, array])
def test_writes_after_a_subprocess_has_run_reach_the_trainer(fresh, ring_bytes):
    def make(index):
        leaf = fresh(0)
        subprocess.run(["true"], preexec_fn=os.setsid, check=True)
        leaf += index
        return leaf

    loader = loader_of(make, ring_bytes=ring_bytes)
    assert_same(list(loader), [fresh(0) + index for index in range(LENGTH)])


FIELDS = [
    lambda i: torch.full((4,), i),
    lambda i: torch.full((2, 2), i).t(),
    lambda i: np.full(4, i),
    lambda i: i,
    float,
    np.int64,
]


@pytest.mark.parametrize("extra", [str, lambda i: collections.OrderedDict(label=i)])
def test_large_columns_of_every_kind_travel_together(extra):
    samples = Items(lambda i: [field(i) for field in (*FIELDS, extra)], 3 * 8192)
    ring = shmloader.make_loader(samples, 8192, num_workers=1)
    assert_same(list(ring), list(shmloader.make_loader(samples, 8192)))


def test_an_error_in_the_proof_costs_only_a_copy():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.empty:
                raise NotImplementedError
            return function(*args, **(kwargs or {}))

    loader = loader_of(tensor, worker_init_fn=lambda _: Refusing().__enter__())
    assert_same(list(loader), [tensor(index) for index in range(LENGTH)])
    assert shmloader.stats(loader).copied == LENGTH


def grown_array(index):
    leaf = array(index)
    leaf.resize(SIZE, refcheck=False)
    return leaf


def shrunk_array(index):
    leaf = array(index)
    leaf.resize(10, refcheck=False)
    return leaf


@pytest.mark.parametrize(
    "make",
    [
        grown_array,
        shrunk_array,
        lambda i: np.fromiter(range(i, 100_000), np.int32),
        lambda i: tensor(i).resize_(SIZE)[: SIZE // 4].clone(),
        lambda i: tensor(i).share_memory_().clone(),
    ],
)
def test_a_block_can_be_resized_and_moved(make):
    def with_fresh_ones(index):
        return make(index), tensor(index), array(index)

    assert_same(list(loader_of(with_fresh_ones)), [with_fresh_ones(i) for i in range(LENGTH)])


@pytest.mark.needs("allocator hooks")
def test_other_threads_can_free_blocks_and_use_the_arena_meanwhile():
    def make(index):
        done = threading.Event()

        def stack_until_done():
            while not done.is_set():
                assert_same(
                    default_collate([pattern(index, 32 * KiB)])[0], pattern(index, 32 * KiB)
                )

        with ThreadPoolExecutor(2) as pool:
            stacking = pool.submit(stack_until_done)
            for number in range(10):
                pool.submit([tensor(number)].clear).result()
            leaf = tensor(index)
            done.set()
            stacking.result()
        return leaf

    loader = loader_of(make, 30)
    assert_same(list(loader), [tensor(index) for index in range(30)])
    assert shmloader.stats(loader).zero_copy > 0


def test_a_fixed_segment_is_never_outgrown():
    loader = loader_of(FRESH["a list"], ring_bytes=2 * MiB)
    assert_same(list(loader), [FRESH["a list"](index) for index in range(LENGTH)])
    assert shmloader.stats(loader).segment_bytes == 2 * MiB


def test_temporaries_do_not_make_the_segment_grow_on():
    def make(index):
        return sum([tensor(index) for _ in range(1 + index)]) // (1 + index)

    loader = loader_of(make, 40)
    for index, batch in enumerate(loader):
        assert_same(batch, tensor(index))
    assert shmloader.stats(loader).segment_bytes < 10 * SIZE


class Whimsical:
    """Makes each batch in another way. Only in a worker does it keep, spoil and fork."""

    def __init__(self, seed):
        self.seed, self.kept = seed, []

    def __call__(self, index):
        rng = random.Random(f"{self.seed}/{index}")
        for leaf in self.kept:
            leaf[...] = -1
        self.kept.clear()
        fields = [self._field(rng, index + number) for number in range(rng.randint(1, 4))]
        return collections.OrderedDict(fields=fields) if rng.random() < 0.1 else fields

    def _field(self, rng, index):
        leaf = pattern(index, rng.choice([KiB, 40 * KiB, 70 * KiB, 100 * KiB, 120 * KiB, SIZE]))
        remake = [lambda row: row.numpy().copy(), lambda row: default_collate([row])[0]]
        leaf = rng.choice([as_is, as_is, *remake])(leaf)
        luck = rng.random()
        if torch.utils.data.get_worker_info():
            if luck < 0.1:
                self.kept.append(leaf)
            elif luck < 0.11:
                subprocess.run(["true"], preexec_fn=os.setsid, check=True)
        leaf += 1
        cuts = [slice(None)] * 4 + [slice(7, None), slice(None, None, 2), slice(len(leaf) // 3)]
        leaf = leaf if rng.random() < 0.6 else leaf[rng.choice(cuts)]
        return rng.choice([as_is] * 4 + [torch.as_tensor, lambda one: (one, one[1:])])(leaf)


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_habits_gives_the_right_batches(seed):
    ring_bytes = [None, None, MiB, 3 * MiB][seed % 4]
    batches = list(loader_of(Whimsical(seed), 80, ring_bytes=ring_bytes))
    assert_same(batches, list(map(Whimsical(seed), range(80))))
