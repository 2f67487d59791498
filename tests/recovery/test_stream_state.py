"""A persistent stream that changes itself from epoch to epoch, and whose worker dies."""

import collections
import itertools
import random
import sqlite3
import types

import numpy as np
import pytest
import torch
from support import procfs
from support.faults import Faults
from support.fresh import wait_for
from torch.utils.data import IterableDataset

from shmloader import ShmLoaderError, make_loader


class Stream(IterableDataset):
    """Each epoch's order comes from `step(state)`, which changes that state."""

    def __init__(self, state, step, faults):
        self.state, self.step, self.faults = state, step, faults

    def __iter__(self):
        order = random.Random(str(self.step(self.state))).sample(range(8), 8)
        yield from map(self.faults.at, order)


def count_in_a_dict(state):
    state["passes"] += 1
    return state["passes"]


def make_a_generator(state):
    seed = state.rng.random() if hasattr(state, "rng") else 0
    state.rng = random.Random(seed)
    return seed


def count_in_a_class(state):
    type(state).passes += 1
    return state.passes


def closure():
    passes = 0

    def count():
        nonlocal passes
        return (passes := passes + 1)

    return count


STATES = {
    "dict": (lambda: {"passes": 0}, count_in_a_dict),
    "long list": (lambda: list(range(5000)), lambda it: random.Random(0).shuffle(it) or it[:9]),
    "deque": (lambda: collections.deque(range(9)), lambda it: it.rotate() or it[0]),
    "set": (set, lambda it: it.add(len(it)) or len(it)),
    "array": (lambda: np.zeros(3), lambda it: np.add(it, 1, out=it)),
    "tensor": (lambda: torch.zeros(1, dtype=torch.bfloat16), lambda it: it.add_(1)),
    "generator": (lambda: np.random.default_rng(0), lambda it: it.random()),
    "new generator": (types.SimpleNamespace, make_a_generator),
    "class": (lambda: type("Counted", (), {"passes": 0})(), count_in_a_class),
    "closure": (closure, lambda it: it()),
}


def epochs(dataset, kills, stop_after=None):
    options = {"max_restarts": 2} if kills else {"transport": "stock"}
    options |= {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = make_loader(dataset, None, **options)
    for epoch in range(5):
        yield list(itertools.islice(loader, stop_after))
        if epoch in kills:
            (worker := loader._iterator._workers[0]).kill()
            wait_for(lambda worker=worker: not procfs.running(worker.pid))


@pytest.mark.parametrize("stop_after", [None, 3])
@pytest.mark.parametrize("kind", STATES)
def test_the_state_is_restored(kind, stop_after, tmp_path):
    make, step = STATES[kind]
    expected = list(epochs(Stream(make(), step, Faults(tmp_path)), (), stop_after))
    assert len(set(map(str, expected))) == 5
    faults = Faults(tmp_path, {} if stop_after else {3: [None, "kill"]})
    assert list(epochs(Stream(make(), step, faults), (2, 3), stop_after)) == expected


def connect(state):
    state.db = state.db or sqlite3.connect(":memory:")
    return state.db.total_changes


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (itertools.count, next),
        (lambda: (number for number in range(9)), next),
        (lambda: types.SimpleNamespace(db=None), connect),
        (list, lambda cache: cache.append(bytes(17 << 20))),
    ],
)
def test_a_state_that_cannot_be_restored_is_an_error(make, step, tmp_path):
    with pytest.raises(ShmLoaderError, match=r"may have changed dataset\.state, which cannot"):
        list(epochs(Stream(make(), step, Faults(tmp_path)), [0]))


class Reader:
    db = None

    def __getstate__(self):
        return {}


def test_what_getstate_leaves_out_is_not_state(tmp_path):
    assert len(list(epochs(Stream(Reader(), connect, Faults(tmp_path)), [0, 2]))) == 5


class Told(IterableDataset):
    def __init__(self):
        self.epoch = torch.zeros((), dtype=torch.long)

    def __iter__(self):
        yield int(self.epoch)


def test_a_tensor_that_the_trainer_shares_with_spawned_workers_is_not_rewound():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader, got = make_loader(dataset := Told(), None, max_restarts=1, **options), []
    for epoch in range(3):
        got += loader
        dataset.epoch += 1
        if epoch == 1:
            (worker := loader._iterator._workers[0]).kill()
            wait_for(lambda worker=worker: not procfs.running(worker.pid))
    assert (got, int(dataset.epoch)) == ([0, 1, 2], 3)
