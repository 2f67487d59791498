"""SharedCache in one process: its arguments, its results, and what it does not store."""

import collections
import copy
import enum
import functools
import gc
import io
import pickle
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.data import KiB, MiB, assert_same, pattern

from shmloader import SerializationError, SharedCache
from shmloader._shared.cache import draws

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
Pair = collections.namedtuple("Pair", "left right")
Level = enum.IntEnum("Level", "LOW")


def echo(*args, **kwargs):
    return args, kwargs


def miss_and_hit(result):
    cache = SharedCache(lambda: result, "256MiB")
    both = cache(), cache()
    assert cache.cache_info()[:3] == (1, 1, 1)
    return both


ARGUMENTS = st.recursive(
    st.integers() | st.booleans() | st.text("1a',()[]\\\udc80é") | st.text("1a/").map(Path),
    lambda inner: st.lists(inner, max_size=2).map(tuple) | st.builds(Pair, inner, inner),
    max_leaves=3,
)
CALLS = st.tuples(st.lists(ARGUMENTS, max_size=2), st.dictionaries(st.just("self"), ARGUMENTS))


@SEEDED
@given(st.lists(CALLS, max_size=5))
def test_each_call_gets_the_result_for_its_own_arguments(calls):
    cache = SharedCache(echo, "1MiB")
    for args, kwargs in calls * 2:
        assert repr(cache(*args, **kwargs)) == repr(echo(*args, **kwargs))
    distinct = len(set(map(repr, calls)))
    assert cache.cache_info()[:3] == (2 * len(calls) - distinct, distinct, distinct)


def test_arguments_are_compared_by_value():
    cache = SharedCache(echo, "1MiB")
    cache(7, ("seven", Path("a/b")))
    for number in (np.int64(7), np.uint8(7)):
        cache(number, (np.array(["seven"])[0], Path("a") / "b"))
    assert cache.cache_info()[:3] == (2, 1, 1)
    for other in (1, True, "1", Path("1"), (1,), ((1,),), (1, 1), Pair(1, 1)):
        assert repr(cache(other)) == repr(echo(other))


@pytest.mark.parametrize(
    "bad", [1.0, None, b"a", [1], {}, Level.LOW, torch.tensor(1), np.arange(1), np.timedelta64(1)]
)
def test_other_arguments_are_an_error_that_names_their_type(bad):
    cache = SharedCache(pytest.fail, "1MiB")
    for call in (lambda: cache(bad), lambda: cache((1, (bad,))), lambda: cache(key=bad)):
        with pytest.raises(TypeError, match=f"strings, paths .* of type {type(bad).__name__}"):
            call()


def test_bad_settings_are_errors_and_sizes_are_taken_as_typed():
    with pytest.raises(TypeError, match="function must be callable, but got '8GiB'"):
        SharedCache("8GiB", echo)
    for size in (0, -1, "lots", None, True):
        with pytest.raises(ValueError, match="max_bytes must be a positive number of bytes"):
            SharedCache(echo, size)
    with pytest.raises(TypeError, match="process group that this rank is in"):
        SharedCache(echo, "1MiB", group="world")
    for size in ("2 GiB", "2g", np.int64(2 << 30), 2.0**31):
        assert repr(SharedCache(functools.partial(echo), size)).endswith("of echo, up to 2 GiB>")
    assert SharedCache(echo, 1 << 80)(1) == SharedCache(echo, 1)(1) == echo(1)


def test_each_call_gives_a_whole_object_that_the_caller_may_change():
    image = torch.rand(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    result = {
        "tensors": [
            *(image, torch.rand(9, 9)[3:, 2], torch.arange(9)[4:], torch.tensor(True)),
            *(torch.empty(0, 2), torch.eye(2).to_sparse(), torch.rand(2).bfloat16()),
            *(torch.rand(2, dtype=torch.cfloat).conj(), torch.ones(2).expand(3, 2)),
            *(torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))),
        ],
        "read-only": np.frombuffer(b"abcd", np.uint8),
        "others": Pair(
            (b"ab", bytearray(b"cd"), None, np.float32(2), np.array([{}, None])),
            [np.zeros(2, "u1,>f4"), np.array(["ab"]), np.ma.masked_equal([1, 2], 2)],
        ),
        "large": (pattern(1, 8 * MiB), bytes(3 * MiB)),
    }
    expected = copy.deepcopy(result)
    cache = SharedCache(lambda: result, "64MiB")
    for _ in range(3):
        got = cache()
        assert_same(got, expected)
        assert got["tensors"][0].stride() == image.stride()
        got["tensors"][0].zero_().resize_(1000), got["large"][0].zero_()
        got["read-only"].fill(0), got["others"].left[1].clear(), got.clear()
    assert_same(result, expected)
    assert cache.cache_info()[:3] == (2, 1, 1)


@SEEDED
@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.data(),
)
def test_an_array_keeps_its_elements_and_the_order_of_its_axes(array, data):
    view = array.transpose(data.draw(st.permutations(range(array.ndim))))
    view = view[:: data.draw(st.sampled_from([1, -1, 2]))] if array.ndim else view
    for got in miss_and_hit(view):
        assert_same(got, view)
        assert got.flags.writeable
        assert got.ravel("K").tobytes() == view.copy("K").ravel("K").tobytes()


def test_pictures_keep_their_pixels_mode_and_palette():
    Image = pytest.importorskip("PIL.Image")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 4), np.uint8))

    def check(make):
        expected = make()
        for got in miss_and_hit(make()):
            assert (type(got), got.mode, got.info) == (type(expected), expected.mode, expected.info)
            assert got.tobytes() == expected.tobytes()
            assert got.convert("RGBA").tobytes() == expected.convert("RGBA").tobytes()
            got.paste(1, (0, 0, 3, 3))

    for mode in ("1", "L", "RGB", "RGBA", "CMYK", "P", "I", "F"):
        check(functools.partial(noise.convert, mode))
    check(lambda: noise.convert("RGB").quantize(8))
    for name in ("JPEG", "PNG", "GIF", "BMP", "TIFF"):
        noise.convert("RGB").save(file := io.BytesIO(), name)
        check(lambda data=file.getvalue(): Image.open(io.BytesIO(data)))  # noqa: B008


def test_a_result_that_cannot_be_pickled_is_named():
    cache = SharedCache(lambda _: threading.Lock(), "1MiB")
    with pytest.raises(SerializationError, match=r"<lambda> for \(3,\) in a SharedCache: .*lock"):
        cache(3)


def test_it_fills_until_max_bytes_and_keeps_what_it_has():
    cache = SharedCache(pattern, "1MiB")
    cache(0, 2 * MiB)
    for _ in range(2):
        for index in range(40):
            assert torch.equal(cache(index, 100 * KiB), pattern(index, 100 * KiB))
    info = cache.cache_info()
    assert (info.hits, info.misses, info.items) == (10, 71, 10)
    assert 1000 * KiB < info.bytes < 1004 * KiB
    cache(9, 100 * KiB), cache(0, KiB), cache(0, KiB)
    assert cache.cache_info()[:3] == (12, 72, 11)


def test_a_call_that_raises_is_not_stored():
    outcomes = [OSError("not yet"), "loaded"]

    def load(index):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    cache = SharedCache(load, "1MiB")
    with pytest.raises(OSError, match="not yet"):
        cache(0)
    assert [cache(0), cache(0), cache.cache_info()[:3]] == ["loaded", "loaded", (1, 2, 1)]


DRAWS = {
    "random": random.random,
    "random.gauss": lambda: random.gauss(0, 1),
    "np.random.rand": np.random.rand,
    "np.random.randn": np.random.randn,
    "a whole turn of NumPy's state": lambda: np.random.rand(312).sum(),
    "torch.rand": lambda: torch.rand(()).item(),
    "torch.randn": lambda: torch.randn(()).item(),
}


@pytest.mark.parametrize("is_quick", [True, False])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_call_that_draws_is_not_stored_and_warns_once(draw, is_quick, monkeypatch):
    assert draws._bytes_show_draws()
    monkeypatch.setattr(draws, "_bytes_show_draws", lambda: is_quick)

    def epochs(load):
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        return [(load(index), draw()) for index in (0, 1, 1, 2, 1, 0, 1)]

    def load(index):
        return index % 2 and draw()

    cache = SharedCache(load, "1MiB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert epochs(cache) == epochs(load)
        cache(1), cache(1)
    assert cache.cache_info()[:3] == (1, 8, 2)
    assert ["draws from the global generator" in str(it.message) for it in caught] == [True]


@pytest.mark.skipif(not hasattr(np.random, "set_bit_generator"), reason="needs NumPy 1.24")
def test_a_draw_from_a_replaced_bit_generator_is_seen_too():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        cache = SharedCache(np.random.rand, "1MiB")
        with pytest.warns(RuntimeWarning, match="draws from"):
            assert cache() != cache()
    finally:
        np.random.set_bit_generator(usual)


def test_threads_share_it_and_the_function_may_call_it():
    cache = SharedCache(lambda n: n if n < 2 else cache(n - 1) + cache(n - 2), "1MiB")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cache, [90] * 8)) == {2880067194370816120}
    assert cache.cache_info().items == 91


class Scaled:
    def __init__(self, scale):
        self.scale = scale
        self.load = SharedCache(self.load, "8MiB")

    def load(self, index):
        return pattern(index, MiB) * self.scale


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    assert file.tell() < 4 * KiB
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [lambda it: pickle.loads(pickle.dumps(it)), copy.deepcopy, saved_and_loaded]
)
def test_a_copy_has_the_function_and_the_size_and_no_contents(clone):
    dataset = Scaled(2)
    dataset.load(1)
    twin = clone(dataset)
    assert (repr(twin.load), twin.load.cache_info()) == (repr(dataset.load), (0, 0, 0, 0))
    twin.scale = 3
    assert torch.equal(twin.load(1), pattern(1, MiB) * 3)
    assert torch.equal(dataset.load(1), pattern(1, MiB) * 2)
    assert torch.equal(clone(dataset.load)(1), pattern(1, MiB) * 2)


def test_an_empty_slice_keeps_nothing_of_its_tensor():
    table = torch.zeros(MiB, 4)
    cache = SharedCache(lambda: table[5:5], "64MiB")
    assert cache().shape == cache().shape == (0, 4)
    assert cache.cache_info().bytes < MiB


def test_a_truncated_picture_raises_what_it_would_without_the_cache():
    image = pytest.importorskip("PIL.Image")
    image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    cache = SharedCache(lambda: image.open(io.BytesIO(file.getvalue()[:999])), "1MiB")
    with pytest.raises(OSError, match="truncated"):
        cache()


class Source:
    def __init__(self, size=1):
        self.size, self.decode = size, SharedCache(self.decode, "64MiB")

    def decode(self, index):
        return bytes([index]) * self.size


def test_a_cache_in_the_place_of_its_own_method_can_be_pickled():
    source = Source()
    assert pickle.loads(pickle.dumps(source)).decode(1) == b"\1"
    assert pickle.loads(pickle.dumps(source.decode))(2) == b"\2"


def test_a_dropped_datasets_cache_goes_before_another_is_made():
    (source := Source(20 * MiB)).decode(0)
    gc.collect()  # It is now in the oldest generation.
    dropped = weakref.ref(source)
    del source
    Source()
    assert dropped() is None
