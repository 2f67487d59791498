"""Any batch arrives as it was made."""

import collections
import dataclasses
import datetime
import decimal
import pickle
import threading
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from PIL import Image
from support import procfs
from support.data import Items, KiB, MiB, as_is, assert_same
from torch.utils.data import DataLoader

from shmloader import SerializationError, make_loader, stats

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Sample:
    image: object
    extra: object = None


class Tagged(torch.Tensor):
    pass


def loader_of(make, count=1, **options):
    return make_loader(Items(make, count), None, collate_fn=as_is, num_workers=1, **options)


@pytest.fixture(params=["native", "general", "streamed"])
def send(request):
    """Sends a value through each encoder, and through a ring with next to no arena."""

    def send(value):
        wrapped = value if request.param == "native" else Sample(value)
        ring_bytes = "16KiB" if request.param == "streamed" else None
        [got] = loader_of(lambda _: wrapped, ring_bytes=ring_bytes)
        return got if request.param == "native" else got.image

    return send


def random_bits(dtype, *shape):
    high = 2 if dtype is torch.bool else 256
    return torch.randint(high, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def test_every_dtype(send):
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32"
    names += " float64 complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e5m2fnuz"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        batch = [random_bits(getattr(torch, n), 3, k) for n in names.split() for k in (5, 9000)]
        for got, sent in zip(send(batch), batch, strict=True):
            assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
            assert torch.equal(got.view(torch.uint8), sent.view(torch.uint8))


@pytest.mark.parametrize("n", [3, 100])
def test_shapes_and_strides(send, n):
    batch = [
        torch.tensor(3.5),
        torch.zeros(0),
        torch.zeros(2, 0, n),
        torch.rand(n, n + 1).t(),
        torch.rand(1, n).expand(1000, n),
        torch.rand(()).expand(n),
        torch.rand(2, 3, n, n).contiguous(memory_format=torch.channels_last),
        torch.rand(n, n, 3).permute(2, 0, 1),
        torch.rand(n, n)[1:, 1:],
        torch.rand(n * n).unfold(0, n, 1),
        torch.rand(n, 1).as_strided((n, 1), (1, 77)),
    ]
    got = send(batch)
    assert_same(got, batch)
    assert [t.stride() for t in got] == [t.stride() for t in batch]


@pytest.mark.parametrize("n", [8, 200])
def test_aliasing_and_identity(send, n):
    base, shared_list = torch.rand(n, n), [1]
    batch = [base, base, base[1:], base.t(), base[:, 2], base.view(torch.uint8)[0, 1:]]
    got, first, second = send([batch, shared_list, shared_list])
    assert got[0] is got[1]
    assert first is second
    assert len({tensor.untyped_storage().data_ptr() for tensor in got}) == 1
    got[0].fill_(2.0)
    assert_same(got, [t if i else t.fill_(2.0) for i, t in enumerate(batch)])


def test_sparse_views_that_cross_stay_aliased(send):
    table = torch.zeros(300, 300)
    row, column = send([table[5], table[:, 7]])
    row[7] = 1
    assert column[5] == 1


def test_cycles_and_deep_nesting(send):
    loop = [torch.ones(2)]
    loop.append((loop, {"again": loop}))
    got = send(loop[1])
    assert got[0][1] is got
    assert got[1]["again"] is got[0]
    deep = [torch.ones(2)]
    for _ in range(100):
        deep = [deep]
    assert_same(send(deep), deep)


def test_gradients_and_parameters(send):
    batch = [
        torch.rand(100, 100, requires_grad=True),
        torch.nn.Parameter(torch.rand(100, 100)),
        torch.nn.Parameter(torch.rand(3), requires_grad=False),
    ]
    got = send(batch)
    assert_same(got, batch)
    assert all(tensor.is_leaf for tensor in got)


@pytest.mark.needs("hole punching")
def test_a_subclass_keeps_its_attributes_and_uses_the_segment():
    tagged = torch.rand(24 * MiB // 4)[: 64 * KiB].as_subclass(Tagged)
    tagged.source, tagged.mask = "camera", torch.ones(3)
    loader = loader_of(lambda _: tagged)
    [got] = loader
    assert_same(got, tagged)
    assert_same(vars(got), vars(tagged))
    assert procfs.in_segment(got)
    assert stats(loader).bytes < 260 * KiB


@pytest.mark.needs("hole punching")
def test_a_reducer_registered_with_multiprocessing_is_used():
    class Handle:
        pass

    ForkingPickler.register(Handle, lambda handle: (Sample, (torch.ones(100, 100),)))
    [got] = loader_of(lambda _: Handle(), multiprocessing_context="fork")
    assert_same(got, Sample(torch.ones(100, 100)))
    assert procfs.in_segment(got.image)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_nested_and_jagged(send):
    dense = torch.rand(100, 100).mul(torch.rand(100, 100) < 0.5)
    parts = [torch.rand(n, 100) for n in (1, 70, 3)]
    batch = [
        dense.to_sparse(),
        torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)),
        dense.to_sparse_csr(),
        dense.to_sparse_bsc((2, 2)),
        torch.zeros(3, 3).to_sparse(),
        torch.nested.nested_tensor(parts),
        torch.nested.nested_tensor(parts, layout=torch.jagged),
    ]
    got = send(batch)
    assert_same(got, batch)
    assert [tensor.is_coalesced() for tensor in got[:2]] == [True, False]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="stock cannot send one either")
def test_a_meta_tensor(send):
    assert_same(send(torch.empty(3, 4, device="meta")), torch.empty(3, 4, device="meta"))


def test_storages(send):
    tensor = torch.arange(10_000.0)
    got, storage, nothing = send([tensor, tensor.untyped_storage(), torch.UntypedStorage()])
    assert (storage.data_ptr(), storage.nbytes()) == (got.data_ptr(), 40_000)
    assert nothing.nbytes() == 0


def test_an_already_shared_tensor_stays_shared(send):
    shared = torch.zeros(10).share_memory_()
    got = send(shared[2:])
    shared[2] = 9
    assert got.is_shared()
    assert got[0] == 9


def test_a_tensor_over_a_mapped_file(send, tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(256)))
    mapped = torch.from_file(str(tmp_path / "data"), shared=False, size=256, dtype=torch.uint8)
    assert send(mapped[3:6]).tolist() == [3, 4, 5]


@pytest.mark.parametrize("n", [3, 100])
def test_numpy_arrays_of_every_kind(send, n):
    table = np.random.rand(n, n + 1)
    record = np.zeros(n * n, np.dtype([("a", "u1"), ("b", "f8", 2), ("c", "S3")], align=True))
    record["a"] = np.arange(n * n) % 251
    frozen = table.copy()
    frozen.flags.writeable = False
    batch = [
        *(table.astype(code) for code in "?bBhiqQefdgFD"),
        np.asfortranarray(table),
        np.asfortranarray(table).astype("U8"),
        table[::-1, ::2],
        np.stack([table] * 3, axis=2).transpose(2, 0, 1),
        np.broadcast_to(table[0], (n, n + 1)),
        table.astype("S6")[:, 0],
        (table * 1e6).astype("i8").view("datetime64[s]"),
        (table * 1e6).astype("i8").view("timedelta64[ms]")[::2],
        frozen,
        frozen.astype("U2"),
        np.frombuffer(b"x" * n * n * 4, "S4"),
        np.array(2.5),
        np.array("word"),
        np.zeros((0, n)),
        np.zeros(0, "U3"),
        np.array([{"a": 1}, None, "text"], dtype=object),
    ]
    got = send(batch)
    for array, sent in zip(got, batch, strict=True):
        assert (type(array), array.dtype, array.shape) == (np.ndarray, sent.dtype, sent.shape)
        assert np.array_equal(array, sent)
        assert array.flags.writeable
        assert np.isfortran(array) == np.isfortran(sent)
    structured, masked, records = send(
        [record, np.ma.masked_less(table, 0.5), record.view(np.recarray)]
    )
    assert structured.dtype == record.dtype
    assert np.array_equal(structured, record)
    assert np.array_equal(masked.mask, table < 0.5)
    assert np.array_equal(masked.data, table)
    assert np.array_equal(records.a, record["a"])


def test_a_foreign_byte_order_arrives_as_with_stock(send):
    array = np.arange(10_000, dtype=">f4")
    assert_same(send(array), pickle.loads(pickle.dumps(array, 4)))


class Refills:
    scratch = np.zeros(3)

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        self.scratch[:] = self.value
        return Sample, (self.scratch[:],)


def test_an_array_is_taken_as_it_was_when_its_owner_was_pickled(send):
    assert [got.image[0] for got in send([Refills(n) for n in range(3)])] == [0, 1, 2]


def test_a_compacted_crop_stays_channels_last(send):
    images = torch.rand(2, 3, 90, 90).contiguous(memory_format=torch.channels_last)
    got = send(images[:, :, 5:45, 5:45])
    assert_same(got, images[:, :, 5:45, 5:45])
    assert got.is_contiguous(memory_format=torch.channels_last)


def test_an_array_of_tensors(send):
    array = np.empty(1, dtype=object)
    array[0] = torch.ones(100, 100)
    assert_same(send(array)[0], array[0])


def test_python_values(send):
    plain = [
        *(None, True, False, 0, -1, 2**31, -(2**31) - 1, 2**63 - 1, -(2**63)),
        *(0.1, -0.0, float("inf"), float("nan")),
        *("", "é", "\ud800", "猫" * 100, "x" * 255, "x" * 256, "y" * 100_000),
        *(b"", b"\0", bytes(range(256)) * 8000),
        *((), [], {}, {1: 2, (3, "k"): [4], None: b"5"}, [str(n) for n in range(50_000)]),
    ]
    assert_same(send(plain), plain)
    others = [
        *(2**64, 1j, {1, 2}, range(3), bytearray(b"ab" * 100_000), np.float32(2), np.str_("s")),
        *(decimal.Decimal("1.5"), datetime.date(2020, 1, 2), torch.Size([2]), torch.float16),
        Pair(torch.ones(2), Sample(np.ones(3))),
        collections.OrderedDict(b=1, a=torch.ones(1)),
    ]
    assert_same(send(others), others)


class OutOfBand:
    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return OutOfBand, (pickle.PickleBuffer(self.data),)


@pytest.mark.parametrize("ring_bytes", [None, "16KiB"])
def test_another_librarys_pickle_buffers_do_not_mix_with_ours(ring_bytes):
    def make(_):
        return [torch.ones(2), OutOfBand(b"z" * 100_000), torch.zeros(2)]

    [got] = loader_of(make, ring_bytes=ring_bytes)
    assert (got[0].tolist(), got[1].data, got[2].tolist()) == ([1, 1], b"z" * 100_000, [0, 0])


def test_pil_images(send):
    image = Image.fromarray(np.random.randint(256, size=(200, 300, 3), dtype=np.uint8))
    assert_same(send([image, image.convert("P")]), [image, image.convert("P")])


def test_ten_thousand_tensors(send):
    batch = [torch.full((3,), number) for number in range(10_000)]
    assert torch.equal(torch.stack(send(batch)), torch.stack(batch))


# Where stock gives wrong values, or hangs.


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("ring_bytes", [None, "16KiB"])
def test_a_dataset_that_refills_one_tensor(size, ring_bytes):
    buffer = torch.zeros(size)
    expected = [item.clone() for item in DataLoader(Items(buffer.fill_, 20), None)]
    assert_same(list(loader_of(buffer.fill_, 20, ring_bytes=ring_bytes)), expected)


def test_lazy_conjugation(send):
    z = torch.tensor([1 + 2j] * 5000)
    conjugate, negative, tagged = send([z.conj(), z.conj().imag, z.conj().as_subclass(Tagged)])
    assert conjugate.tolist() == tagged.resolve_conj().tolist() == [1 - 2j] * 5000
    assert negative.tolist() == [-2] * 5000


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized(send):
    values = torch.rand(2, 20_000)
    batch = [
        torch.quantize_per_tensor(values, 0.01, 3, torch.quint8),
        torch.quantize_per_channel(
            values, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8
        ),
    ]
    assert_same(send(batch), batch)


@pytest.mark.parametrize(
    "pick",
    [
        lambda table: [table.view(-1)[5000:5256]],
        lambda table: [table[:, 9]],
        lambda table: [table[0, :128], table[-1, :128]],
        lambda table: [table[:128, 3], table[:128, 4]],
        lambda table: [table[:, 9:10].expand(256, 1000)],
    ],
    ids=["slice", "column", "two far slices", "two columns", "expanded column"],
)
def test_a_view_of_96_mib_ships_1_kib(pick):
    table = torch.arange(24 * MiB, dtype=torch.int32).view(256, -1)
    loader = loader_of(lambda _: pick(table))
    [got] = loader
    assert_same(got, pick(table))
    assert sum(tensor.untyped_storage().nbytes() for tensor in got) == KiB
    assert stats(loader).bytes < 2 * KiB


def freed():
    tensor = torch.ones(5)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "field", "cause"),
    [
        (lambda: (1, {"lock": threading.Lock()}), 'batch[1]["lock"]', "cannot pickle"),
        (lambda: [torch.ones(2, requires_grad=True) * 2], "batch[0]", "non-leaf tensor"),
        (lambda: Pair(1, Sample(2, [lambda: 3])), "batch.right.extra[0]", "local object"),
        (lambda: {7: freed()}, "batch[7]", "does not hold all of its elements"),
        (lambda: (n for n in ()), "batch", "generator"),
    ],
)
def test_a_batch_that_cannot_be_sent_names_its_field(make, field, cause):
    batches = iter(loader_of(lambda index: make() if index == 1 else index, 4))
    assert next(batches) == 0
    with pytest.raises(SerializationError) as raised:
        next(batches)
    last_line = str(raised.value).strip().splitlines()[-1]
    assert f"cannot send {field} (" in last_line
    assert cause in last_line
    assert list(batches) == [2, 3]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_batch_that_cannot_be_rebuilt_fails_in_its_turn():
    batches = iter(loader_of(lambda index: Unloadable() if index == 1 else index, 4))
    assert next(batches) == 0
    with pytest.raises(SerializationError, match=r"cannot rebuild a batch.*not a number"):
        next(batches)
    assert list(batches) == [2, 3]


def test_indices_that_cannot_be_sent():
    with pytest.raises(SerializationError, match=r"indices\[1\]"):
        iter(make_loader([1], batch_sampler=[[0, threading.Lock()]], num_workers=1))
