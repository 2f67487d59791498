"""A worker's default_collate takes short cuts, and must give just what torch's own does."""

import collections
import collections.abc
import functools
import re
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.data import assert_same
from support.fresh import run_fresh
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torchs

import shmloader

Pair = collections.namedtuple("Pair", ["left", "right"])


def in_a_worker(samples, **options):
    [batch] = shmloader.make_loader(samples, len(samples), num_workers=1, **options)
    return batch


def walk_is_ours(_):
    return hasattr(torchs.collate, "__wrapped__")


def test_the_native_walk_is_in_use():
    assert in_a_worker([0], collate_fn=walk_is_ours)
    assert not walk_is_ours(None)


@pytest.mark.parametrize(
    "samples",
    [
        [3, -1, 0],
        [2**63 - 1, -(2**63)],
        [True, False],
        [1, True],
        [1, 2.5],
        [1, np.int8(2)],
        [("a", 1), ("b", 2)],
        [["a", 1], ("b", 2)],
        [{"a": "b", 1: (torch.ones(2), [2])}, {1: (torch.zeros(2), [3]), "a": "c", "more": 0}],
        [(), ()],
        [{}, {}],
        [Pair(1, (2, "a")), Pair(3, (4, "b"))],
        [collections.OrderedDict(a=(1,)), collections.OrderedDict(a=(2,))],
        [{"a": 1}, collections.defaultdict(int)],
    ],
    ids=str,
)
def test_samples_collate_as_without_workers(samples):
    assert_same(in_a_worker(samples), default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [1, 2**63],
        [1, -(2**63) - 1],
        [1, None],
        [(1, 2), (1,)],
        [[1], [1, 2]],
        [{"a": 1}, {"b": 1}],
        [{"a": [None]}, {"a": [None]}],
    ],
    ids=str,
)
def test_samples_that_torch_refuses_are_refused(samples):
    with pytest.raises((RuntimeError, TypeError, ValueError, KeyError)) as refusal:
        default_collate(samples)
    with pytest.raises(refusal.type, match=re.escape(str(refusal.value))):
        in_a_worker(samples)


def test_a_sample_that_contains_itself_is_an_error():
    sample = []
    sample.append(sample)
    with pytest.raises(RecursionError):
        in_a_worker([sample, sample])


def count(batch, **_):
    return len(batch)


@pytest.mark.parametrize("when", ["before", "in the worker"])
@pytest.mark.parametrize(
    ("kind", "sample"),
    [(int, 1), (torch.Tensor, torch.ones(2)), (tuple, (1,)), (collections.abc.Mapping, {"a": 1})],
)
def test_a_collate_that_the_user_registered_is_kept(kind, sample, when, monkeypatch):
    def register(_=None):
        monkeypatch.setitem(torchs.default_collate_fn_map, kind, count)

    if when == "before":
        register()
    assert in_a_worker([[sample]] * 3, worker_init_fn=register) == [3]


def test_a_map_of_the_users_own_is_kept():
    def own_collate(batch):
        return torchs.collate(batch, collate_fn_map={int: count})

    assert in_a_worker([(1,)] * 3, collate_fn=own_collate) == [3]


def wrap_torchs_functions(_=None):
    original = torchs.collate

    @functools.wraps(original)
    def collate(batch, **options):
        return "a list" if type(batch[0]) is list else original(batch, **options)

    torchs.collate = collate
    mine = functools.wraps(torchs.collate_tensor_fn)(lambda batch, **_: "a tensor")
    torchs.collate_tensor_fn = torchs.default_collate_fn_map[torch.Tensor] = mine


def collate_with_wrappers(when):
    assert "shmloader._torch_private" not in sys.modules
    if when == "after first use":
        in_a_worker([0])
    if when != "in the worker":
        wrap_torchs_functions()
    init = wrap_torchs_functions if when == "in the worker" else None
    samples = [{"a": [1], "b": torch.ones(1)}] * 2
    return in_a_worker(samples, worker_init_fn=init, multiprocessing_context="fork")


@pytest.mark.parametrize("when", ["before first use", "after first use", "in the worker"])
def test_wrappers_around_torchs_own_functions_are_kept(when):
    assert run_fresh(collate_with_wrappers, when) == {"a": "a list", "b": "a tensor"}


def test_a_batch_can_refer_to_torchs_walk():
    walk = torchs.collate
    assert in_a_worker([0], collate_fn=lambda _: [walk, torchs.collate]) == [walk, walk]


@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.func.grad])
def test_labels_collate_inside_a_transform(transform):
    def collate(labels):
        return transform(lambda x: (x * default_collate(labels)).sum())(torch.ones(2))

    assert_same(in_a_worker([1, 2], collate_fn=collate), collate([1, 2]))


LEAVES = [int, str, float, bool, np.int16, lambda n: torch.full((2,), n), lambda n: None]
NESTS = [tuple, list, lambda fields: dict(enumerate(fields))]
shapes = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.tuples(st.sampled_from(NESTS), st.lists(inner, max_size=3)),
    max_leaves=6,
)


def build(shape, number):
    if callable(shape):
        return shape(number)
    nest, fields = shape
    return nest([build(field, number + at) for at, field in enumerate(fields)])


def outcome(collate, *arguments):
    try:
        return collate(*arguments)
    except Exception as error:
        return type(error), str(error)


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(shapes, st.integers(0, 3), st.lists(shapes, max_size=1))
def test_the_walk_agrees_with_torch_on_any_samples(shape, rows, odd_ones):
    # Late, as collate_with_wrappers needs this file to import with shmloader still unused.
    from shmloader import _codec, _core  # noqa: F401

    samples = [build(each, 10 * row) for row, each in enumerate([shape] * rows + odd_ones)]
    assert_same(
        outcome(_core.collate_columns, samples, default_collate), outcome(default_collate, samples)
    )
