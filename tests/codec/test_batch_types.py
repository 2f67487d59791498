"""The batches that real collate functions return need no copy, and no trick can spoil them."""

import collections
import copyreg
import dataclasses
import enum
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from support.data import assert_same
from test_arena_allocator import LENGTH, array, in_segment, loader_of, spoil, strongly, tensor

import shmloader


class Named(typing.NamedTuple):
    data: object
    label: int


@dataclasses.dataclass
class Fields:
    data: object
    meta: dict


@dataclasses.dataclass(frozen=True, slots=True)
class Slots:
    data: object


class Split(enum.Enum):
    TRAIN = 1


class Encoding(collections.UserDict):
    """As Hugging Face's BatchEncoding is."""

    def __getattr__(self, name):
        if name == "data" or name not in self.data:
            raise AttributeError(name)
        return self.data[name]

    def __getstate__(self):
        return {"data": self.data}

    def __setstate__(self, state):
        self.data = state["data"]


def twice(leaf):
    inner = Fields(leaf, {})
    return [inner, Named(inner, 1)]


# Each puts a leaf in a batch, and finds it there again.
CONTAINERS = {
    "namedtuple": (lambda x: Named(x, 3), lambda b: b.data),
    "dataclass": (lambda x: Fields(x, {"split": Split.TRAIN}), lambda b: b.data),
    "slots": (Slots, lambda b: b.data),
    "UserDict": (lambda x: Encoding(ids=x), lambda b: b["ids"]),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), lambda b: b["x"]),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda b: b["x"]),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda b: b.x),
    "np.float32": (lambda x: {"x": x, "scale": np.float32(2)}, lambda b: b["x"]),
    "torch.Size": (lambda x: {"x": x, "size": torch.Size([1, 2])}, lambda b: b["x"]),
    "a container that is in the batch twice": (twice, lambda b: b[1].data.data),
}


@pytest.mark.parametrize("fresh", [tensor, array])
@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.needs("allocator hooks")
@pytest.mark.needs("hole punching")
def test_a_container_costs_no_copy(kind, fresh):
    wrap, unwrap = CONTAINERS[kind]
    loader = loader_of(lambda index: wrap(fresh(index)))
    for index, batch in enumerate(list(loader)):
        assert type(batch) is type(wrap(None))
        assert_same(unwrap(batch), fresh(index))
    assert shmloader.stats(loader).zero_copy == LENGTH - 1


SLICES = {
    "inputs and targets": lambda x: {"inputs": x[:, :-1], "targets": x[:, 1:]},
    "halves": lambda x: (x[:150], x[150:]),
    "features and a label": lambda x: (x[:, :-1], x[:, -1]),
    "the whole and a part": lambda x: (x._base, x[:, 1:]),
    "small rows": lambda x: list(x.view(20, -1)),
}


@pytest.mark.parametrize("kind", SLICES)
@pytest.mark.needs("allocator hooks")
@pytest.mark.needs("hole punching")
def test_slices_of_one_tensor_cost_no_copy(kind):
    def make(index):
        return SLICES[kind](tensor(index).view(300, -1))

    loader = loader_of(make)
    assert_same(list(loader), [make(index) for index in range(LENGTH)])
    assert shmloader.stats(loader).zero_copy == LENGTH - 1


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[5:], torch.Tensor.detach])
@pytest.mark.needs("allocator hooks")
def test_slices_are_copied_if_the_worker_keeps_another_way_to_them(keep):
    kept = []

    def make(index):
        while kept:
            kept.pop().fill_(-1)
        whole = tensor(index)
        if index % 2:
            kept.append(keep(whole))
        return whole[:-1], whole[1:], in_segment(whole)

    for index, (first, second, in_arena) in enumerate(list(loader_of(make))):
        assert_same([first, second], [tensor(index)[:-1], tensor(index)[1:]])
        assert in_arena == index % 2


class Spoiler:
    """Pickles as None."""

    def __init__(self, leaf):
        self.leaf = leaf

    def __reduce__(self):
        return type(None), ()

    def __del__(self):
        self.leaf[...] = -1


class HidesOne(Fields):
    def __getstate__(self):
        return {"data": self.data}


def with_finaliser(batch, leaf):
    weakref.finalize(batch, spoil, strongly(leaf))
    return batch


def in_a_cycle(leaf):
    batch = Fields(leaf, {})
    batch.meta["batch"] = batch
    return with_finaliser(batch, leaf)


def inside_an_array(leaf):
    return HidesOne(leaf, np.array([Spoiler(leaf), None]))


SPOILING = {
    "a weak reference to the batch": lambda x: with_finaliser(Fields(x, {}), x),
    "a weak reference to a part": lambda x: Fields(x, with_finaliser(Encoding(), x)),
    "a field that is not pickled": lambda x: HidesOne(x, [{"deep": Spoiler(x)}]),
    "an array of objects": inside_an_array,
    "a cycle": in_a_cycle,
}


@pytest.mark.parametrize("fresh", [tensor, array])
@pytest.mark.parametrize("kind", SPOILING)
@pytest.mark.needs("allocator hooks")
def test_no_finaliser_in_a_container_can_spoil_a_batch(kind, fresh):
    def make(index):
        leaf = fresh(index)
        return (SPOILING[kind](leaf) if index else Fields(leaf, {})), in_segment(leaf)

    _, (batch, in_arena) = loader_of(make, 2)
    assert in_arena
    assert_same(batch.data, fresh(1))


class Overwrites:
    def __init__(self, scratch):
        self.scratch = scratch

    def __getstate__(self):
        self.scratch[...] = -1
        return {}


class Registered(Overwrites):
    __getstate__ = None


copyreg.pickle(Registered, lambda it: (dict, (Overwrites.__getstate__(it),)))


class OverwritesLater(list):
    def __iter__(self):
        scratch = self[0]
        yield scratch
        for _ in range(1500):  # pickle reads a little ahead.
            yield None
        scratch[...] = -1


@pytest.mark.parametrize(
    "make",
    [
        lambda x: [x, Overwrites(x)],
        lambda x: [x, Registered(x)],
        lambda x: OverwritesLater([x]),
    ],
    ids=["__getstate__", "copyreg", "an iterator"],
)
def test_an_array_has_the_bytes_that_it_had_when_pickle_reached_it(make):
    batches = loader_of(lambda index: make(array(index)) if index % 2 else [array(index)], 4)
    assert_same([batch[0] for batch in batches], [array(index) for index in range(4)])
