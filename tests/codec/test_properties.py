"""Random batches, ring sizes and orders of keeping, against num_workers=0."""

import numpy as np
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support.data import Items, assert_same
from torch.utils.data import default_collate

from shmloader import make_loader

DTYPES = [torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64, torch.complex64]
VIEWS = [
    lambda t: t,
    lambda t: t.t(),
    lambda t: t[1:],
    lambda t: t[:, :1],
    lambda t: t[:, -1:],
    lambda t: t[::3, ::2],
    lambda t: t[:1].expand(4, -1),
    lambda t: t.diagonal(),
    lambda t: t.conj(),
]


def build(recipe, index):
    """Recipes and not values, so that a batch is made in the worker, as a real one is."""
    kind, *details = recipe
    if kind == "value":
        return details[0]
    if kind in ("list", "tuple", "dict"):
        fields = [build(field, index + at) for at, field in enumerate(details[0])]
        return {"list": list, "tuple": tuple, "dict": lambda f: dict(enumerate(f))}[kind](fields)
    dtype, rows, columns, views = details
    base = ((torch.arange(rows * columns) * 31 + index) % 251).view(rows, columns).to(dtype)
    if kind == "array":
        return [np.asarray(VIEWS[view](base.real.float())) for view in views]
    base = default_collate(list(base)) if kind == "collated" and rows else base
    return [VIEWS[view](base) for view in views if rows or view != 6]


leaves = st.tuples(
    st.sampled_from(["tensor", "collated", "array"]),
    st.sampled_from(DTYPES),
    st.sampled_from([1, 2, 7, 64, 200]),
    st.sampled_from([0, 1, 5, 129, 1000]),
    st.lists(st.integers(0, len(VIEWS) - 1), min_size=1, max_size=3),
) | st.tuples(
    st.just("value"),
    st.none() | st.integers() | st.floats() | st.text() | st.binary() | st.fractions(),
)
recipes = st.recursive(
    leaves,
    lambda inner: st.tuples(
        st.sampled_from(["list", "tuple", "dict"]), st.lists(inner, max_size=4)
    ),
    max_leaves=6,
)


@seed(20)
@settings(max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    batches=st.lists(recipes, min_size=1, max_size=4),
    ring_bytes=st.sampled_from([None, 1, "64KiB", "300KiB", "4MiB"]),
    workers=st.integers(1, 2),
    lifetimes=st.lists(st.integers(0, 16), min_size=16, max_size=16),
)
def test_any_batch_stays_right_for_as_long_as_it_is_kept(batches, ring_bytes, workers, lifetimes):
    dataset = Items(lambda index: build(batches[index % len(batches)], index), 16)
    options = {"batch_size": None, "collate_fn": lambda batch: batch}
    expected = list(make_loader(dataset, **options))
    kept = {}
    loader = make_loader(dataset, num_workers=workers, ring_bytes=ring_bytes, **options)
    for index, kept[index] in enumerate(loader):
        for old in [old for old in kept if old + lifetimes[old] <= index]:
            assert_same(kept.pop(old), expected[old])
    assert index == 15
    for old, batch in kept.items():
        assert_same(batch, expected[old])
