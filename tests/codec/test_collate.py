"""A worker's default_collate takes short cuts, and must give just what torch's own does."""

import collections
import collections.abc
import functools
import re
import sys
import traceback
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.data import Items, assert_same
from support.fresh import run_fresh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torchs
from torch.utils.data._utils import fetch as fetchers

import shmloader

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]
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


def own_collate(samples):
    return default_collate(samples)


def outcomes_of_columns(columns, **options):
    loader = shmloader.make_loader([sample for pair in columns for sample in pair], 2, **options)
    batches, outcomes = iter(loader), []
    for _ in columns:
        try:
            batch = next(batches)
            outcomes.append((batch, batch.stride()))
        except Exception as error:
            outcomes.append(str(error).splitlines()[-1].removeprefix(f"{type(error).__name__}: "))
    assert next(batches, None) is None
    return outcomes


@pytest.mark.parametrize("collate_fn", [default_collate, own_collate])
@pytest.mark.parametrize("length", [6, 6000])
def test_columns_of_tensors_stack_as_with_stock(length, collate_fn):
    plain = torch.arange(length * 2.0).view(2, length)
    odd_ones = [
        *(plain.to(dtype) for dtype in DTYPES),
        torch._neg_view(plain),
        torch.complex(plain, plain).conj(),
        plain.t().contiguous().t(),
        plain[0].expand(2, length),
        torch.cat([plain, plain])[1:3],
        plain[:1],
        plain[:, :1],
        plain.view(length, 2),
        plain.view(2, 1, length),
        plain[0, 1],
        plain[:0],
        plain.to_sparse(),
        plain.clone().requires_grad_(),
        torch.nn.Parameter(plain, requires_grad=False),
        plain.numpy(),
    ]
    columns = [pair for odd in odd_ones for pair in ((odd, odd), (plain, odd), (odd, plain))]
    columns += [(plain.byte(), plain.byte().view(other)) for other in (torch.int8, torch.uint4)]
    ring = outcomes_of_columns(columns, num_workers=1, collate_fn=collate_fn)
    stock = outcomes_of_columns(columns, num_workers=1, transport="stock")
    for got, expected, without_workers in zip(
        ring, stock, outcomes_of_columns(columns), strict=True
    ):
        # A stock worker trips over its own shared storage with some.
        assert_same(
            got, without_workers if isinstance(expected, str) and got != expected else expected
        )


def test_a_column_of_tensors_arrives_beside_any_other_field():
    samples = [{"a": torch.ones(5000) * n, "b": Pair(torch.ones(2), n), "c": n} for n in range(3)]
    assert_same(in_a_worker(samples), default_collate(samples))


def test_a_capsule_that_is_not_ours_cannot_be_sent():
    with pytest.raises(shmloader.SerializationError, match="PyCapsule"):
        in_a_worker([0], collate_fn=lambda _: torch.to_dlpack(torch.ones(1)))


def test_whoever_wraps_the_fetcher_gets_tensors(monkeypatch):
    fetch = fetchers._MapDatasetFetcher.fetch
    monkeypatch.setattr(fetchers._MapDatasetFetcher, "fetch", lambda *args: fetch(*args) + 1)
    assert_same(in_a_worker([1, 2]), torch.tensor([2, 3]))


def wrap_fetch_late(index):
    fetch = fetchers._MapDatasetFetcher.fetch
    if index == 0:
        fetchers._MapDatasetFetcher.fetch = lambda *args: fetch(*args) + 10
    return index


def test_whoever_wraps_the_fetcher_in_mid_epoch_gets_tensors():
    loader = shmloader.make_loader(Items(wrap_fetch_late, 4), 2, num_workers=1)
    assert [batch.tolist() for batch in loader] == [[0, 1], [12, 13]]


class Proxy:
    """Passes for the function that it wraps, as the wrappers of tracing libraries do."""

    def __init__(self, function):
        self._function = function

    def __getattr__(self, name):
        return getattr(self._function, name)

    def __get__(self, fetcher, owner):
        return lambda indices: self._function(fetcher, indices) + 1


def test_a_proxy_of_the_fetcher_gets_tensors(monkeypatch):
    fetcher = fetchers._MapDatasetFetcher
    monkeypatch.setattr(fetcher, "fetch", Proxy(fetcher.fetch))
    assert_same(in_a_worker([1, 2]), torch.tensor([2, 3]))


def test_a_collate_that_a_tool_puts_on_the_fetcher_is_kept(monkeypatch):
    fetch = fetchers._MapDatasetFetcher.fetch

    def first_fetch(fetcher, indices):
        collate = fetcher.collate_fn
        fetcher.collate_fn = lambda samples: collate(samples) + 100
        fetchers._MapDatasetFetcher.fetch = fetch
        return fetch(fetcher, indices)

    monkeypatch.setattr(fetchers._MapDatasetFetcher, "fetch", first_fetch)
    loader = shmloader.make_loader(range(4), 2, num_workers=1)
    assert [batch.tolist() for batch in loader] == [[100, 101], [102, 103]]


@pytest.mark.parametrize("target", [lambda fetcher: fetcher, type], ids=["object", "class"])
def test_a_patch_of_the_fetcher_in_use_gets_tensors(target, monkeypatch):
    made, init = [], fetchers._BaseDatasetFetcher.__init__

    def load(index):
        if index == 0:
            fetch = target(made[0]).fetch
            target(made[0]).fetch = lambda *args: fetch(*args) + made[0].collate_fn([10])
        return index

    monkeypatch.setattr(
        fetchers._BaseDatasetFetcher, "__init__", lambda *args: made.append(args[0]) or init(*args)
    )
    loader = shmloader.make_loader(Items(load, 4), 2, num_workers=1)
    assert [batch.tolist() for batch in loader] == [[0, 1], [12, 13]]


@pytest.mark.parametrize("when", ["before", "in the worker"])
def test_whoever_hooks_the_creation_of_fetchers_gets_torchs(when, monkeypatch):
    kind = torch.utils.data._DatasetKind

    def hook(_=None):
        create = kind.create_fetcher

        def create_fetcher(*args):
            fetcher = create(*args)
            return types.SimpleNamespace(fetch=lambda at: fetcher.fetch(at) + len(fetcher.dataset))

        monkeypatch.setattr(kind, "create_fetcher", create_fetcher)

    if when == "before":
        hook()
    batch = in_a_worker([1, 2], worker_init_fn=None if when == "before" else hook)
    assert_same(batch, torch.tensor([3, 4]))


def test_a_loader_inside_a_worker_gives_tensors():
    def summed(index):
        return sum(batch.sum() for batch in torch.utils.data.DataLoader([index] * 4, 2))

    assert_same(in_a_worker(Items(summed, 3)), torch.tensor([0, 4, 8]))


def callers(_):
    return " ".join(Path(frame.filename).name for frame in traceback.extract_stack())


def test_our_fetcher_serves_every_epoch_of_any_version_of_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("3.0.0"))
    loader = shmloader.make_loader(Items(callers, 1), num_workers=1, persistent_workers=True)
    for _ in range(2):
        [[stack]] = loader
        assert "worker.py fetcher.py" in stack


def test_whoever_wraps_the_worker_loop_gets_tensors(monkeypatch):
    loop = torch.utils.data._utils.worker._worker_loop

    def wrapper(kind, dataset, tasks, results, *rest):
        put = results.put
        results.put = lambda item: put((item[0], item[1] * 2))
        loop(kind, dataset, tasks, results, *rest)

    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_loop", wrapper)
    assert_same(in_a_worker([1, 2]), torch.tensor([2, 4]))


class Doubling(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result.mul_(2) if function is torch.ops.aten.stack.out else result


@pytest.mark.parametrize("length", [2, 6000])
def test_a_dispatch_mode_of_a_worker_sees_the_stack(length):
    batch = in_a_worker([torch.ones(length)] * 2, worker_init_fn=lambda _: Doubling().__enter__())
    assert_same(batch, torch.full((2, length), 2.0))


def test_a_column_of_ints_can_be_resized_in_the_worker():
    def collate(labels):
        return default_collate(labels).resize_(5000)[: len(labels)]

    assert_same(in_a_worker(range(4000), collate_fn=collate), torch.arange(4000))


def test_a_sample_with_no_memory_does_not_crash_the_worker():
    with pytest.raises(RuntimeError, match=r"Caught .*Error in DataLoader worker"):
        in_a_worker([torch._to_functional_tensor(torch.ones(4, 4)[1:])] * 2)


def collate_after_a_passing_patch():
    def half_precision(*args, **kwargs):
        tensor = real(*args, **kwargs)
        return tensor.half() if tensor.is_floating_point() else tensor

    real, torch.empty = torch.empty, half_precision
    in_a_worker([0])
    torch.empty = real
    return in_a_worker([torch.ones(4)] * 4, collate_fn=own_collate)


def test_a_patch_of_torch_empty_during_the_first_epoch_does_not_stick():
    assert_same(run_fresh(collate_after_a_passing_patch), torch.ones(4, 4))


def test_the_default_device_of_a_worker_is_respected():
    assert in_a_worker(
        [1, 2],
        collate_fn=lambda labels: default_collate(labels).is_meta,
        worker_init_fn=lambda _: torch.set_default_device("meta"),
    )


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
    assert "shmloader._compat.collate" not in sys.modules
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
    ours = outcome(_core.collate_columns, None, False, samples, default_collate)
    assert_same(ours, outcome(default_collate, samples))
