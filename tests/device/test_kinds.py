"""Tensors that are not plain, and objects with a `to` of their own, against the fake."""

import contextlib
import time

import pytest
import torch
from support.data import Items, KiB, assert_same, pattern
from support.pinning import pretend_accelerator

from shmloader import make_loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype|quantize|[Ss]parse inv)")


def moved(fake, batch):
    [got] = make_loader([batch], collate_fn=max, device="cpu")
    fake.synchronize()
    return got


class Boxes(torch.Tensor):
    """As with torchvision's tv_tensors, `to` keeps the class and `pin_memory` would not."""

    @classmethod
    def of(cls, tensor, canvas):
        boxes = tensor.as_subclass(cls)
        boxes.canvas = canvas
        return boxes

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        keeps_class = func in (torch.Tensor.to, torch.Tensor.detach)
        return cls.of(result, args[0].canvas) if keeps_class else result


class Masked(torch.Tensor):
    def to(self, device):
        result = super().to(device)
        result.mask = self.mask.to(device)
        result.moves = self.moves + 1
        return result


class Graph:
    """`lengths` stay on the CPU, and `table` is a reference to the whole dataset."""

    def __init__(self, x):
        self.x, self.lengths, self.table, self.calls = x, torch.arange(3), torch.ones(1000), ()

    def pin_memory(self):
        self.x, self.calls = self.x.pin_memory(), (*self.calls, "pin_memory")
        return self

    def to(self, device, non_blocking=False):
        self.x = self.x.to(device=device, non_blocking=non_blocking)
        self.calls += (("to", non_blocking),)
        return self


MATRIX = torch.tensor([[0.0, 1, 0, 2], [3, 0, 0, 4]])


def compressed_rows(tensor):
    return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]


def compressed_columns(tensor):
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def coordinates(tensor):
    return [tensor._indices(), tensor._values()]


def itself(tensor):
    return [tensor]


KINDS = {
    "subclass": (lambda: Boxes.of(MATRIX.T, (4, 4)), itself),
    "subclass with a gradient": (lambda: Boxes.of(MATRIX, (4, 4)).requires_grad_(), itself),
    "parameter": (lambda: torch.nn.Parameter(MATRIX), itself),
    "frozen parameter": (lambda: torch.nn.Parameter(MATRIX, False), itself),
    "conjugate": (lambda: (MATRIX * 1j).conj(), itself),
    "coo": (MATRIX.to_sparse, coordinates),
    "uncoalesced": (lambda: torch.sparse_coo_tensor([[1, 1]], [2, 3], (4,)), coordinates),
    "csr": (MATRIX.to_sparse_csr, compressed_rows),
    "bsc": (lambda: MATRIX.to_sparse_bsc((2, 2)), compressed_columns),
    "jagged": (
        lambda: torch.nested.nested_tensor([MATRIX, MATRIX[:1]], layout=torch.jagged),
        lambda tensor: [tensor.values(), tensor.offsets()],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_bytes_of_each_kind_of_tensor_are_copied_on_our_stream(fake, kind):
    make, parts = KINDS[kind]
    got = moved(fake, expected := make())
    assert_same(got, expected)
    assert all(map(fake.holds, parts(got))) and got.is_leaf
    assert getattr(got, "canvas", None) == getattr(expected, "canvas", None)
    assert not got.is_sparse or got.is_coalesced() == expected.is_coalesced()


def test_a_subclass_whose_to_does_more(fake):
    expected = MATRIX.as_subclass(Masked)
    expected.mask, expected.moves = MATRIX > 0, 0
    got = moved(fake, expected)
    assert_same([got, got.mask], [expected, expected.mask])
    assert fake.holds(got) and (got.moves, expected.moves) == (1, 0)


def test_a_tensor_in_a_graph_is_pinned_and_stays_in_that_graph(fake, monkeypatch):
    pinned = pretend_accelerator(monkeypatch.setattr)
    weight = torch.ones(2, requires_grad=True)
    moved(fake, weight * 3).sum().backward()
    assert (weight.grad.tolist(), len(pinned)) == ([3, 3], 1)


def test_a_tensor_that_cannot_be_pinned_still_moves(fake):
    expected = torch.nested.nested_tensor([MATRIX, MATRIX[:1]])
    assert_same(moved(fake, expected), expected)


def test_an_object_says_which_of_its_tensors_move(fake):
    got = moved(fake, kept := Graph(Boxes.of(MATRIX, (4, 4))))
    assert_same(got.x, kept.x)
    assert fake.holds(got.x) and fake.copied == [MATRIX.nbytes]
    assert got.lengths is kept.lengths and got.table is kept.table
    assert (got.calls, kept.calls) == (("pin_memory", ("to", True)), ())


@pytest.mark.parametrize("size", [KiB, 600 * KiB])
def test_objects_are_copied_ahead_of_their_turn(fake, size):
    dataset, ahead, seen = Items(lambda index: Graph(pattern(index, size)), 20), [], []
    for number, batch in enumerate(make_loader(dataset, None, num_workers=2, device="cpu")):
        fake.enqueue(lambda graph=batch: seen.append(graph.x.clone()))
        ahead.append(len(fake.copied) - number - 1)
        time.sleep(0.01)  # The workers get ahead.
    fake.synchronize()
    assert_same(seen, [pattern(index, size) for index in range(20)])
    assert max(ahead) == 1


class Halving(Graph):
    def to(self, device):
        self.x = self.x.to(device, torch.float16)


class Scaling(Graph):
    def to(self, device):
        self.x[0].mul_(2)
        self.x = self.x.to(device)


class Staying(Graph):
    def to(self, device):
        self.x = self.x.to(torch.float64)


class Unpinnable(Graph):
    def pin_memory(self):
        raise NotImplementedError


@pytest.mark.parametrize("cls", [Halving, Scaling, Staying, Unpinnable])
def test_an_object_ends_as_its_own_to_would_leave_it(fake, cls, monkeypatch):
    usual = fake.hand_over

    def hand_over(event, *args):
        usual(event, *args)
        fake.wait(event)  # On a real device, the work of `to` is queued behind the copy.

    monkeypatch.setattr(fake, "hand_over", hand_over)
    expected = cls(MATRIX.clone())
    expected.to(torch.device("cpu"))
    assert_same(moved(fake, cls(MATRIX.clone())).x, expected.x)


class Normalising(Graph):
    def pin_memory(self):
        self.x = self.x.pin_memory()
        with contextlib.suppress(RuntimeError):
            self.x.div_(255)
        return self


def test_a_pin_memory_that_writes_does_not_reach_the_dataset(fake):
    kept = Normalising(MATRIX.clone())
    assert_same([moved(fake, kept).x, kept.x], [MATRIX, MATRIX])


class Uncopyable(Graph):
    def __copy__(self):
        raise ValueError("no copy")


def test_an_error_comes_in_the_turn_of_its_batch(fake):
    dataset = Items(lambda index: (Uncopyable if index == 20 else Graph)(MATRIX), 24)
    batches = iter(make_loader(dataset, None, num_workers=2, device="cpu"))
    for _ in range(20):
        next(batches)
    with pytest.raises(ValueError, match="no copy"):
        next(batches)
    assert len(list(batches)) == 3


class Casting:
    def __init__(self):
        self.x, self.y = MATRIX.T, torch.arange(4, dtype=torch.int32)

    def pin_memory(self):
        self.x = self.x.contiguous().pin_memory()
        self.y = self.y.long().pin_memory()
        return self

    def to(self, device):
        self.x, self.again, self.y = self.x.to(device), self.x.to(device), self.y.to(device)
        return self


def test_what_pin_memory_computes_is_kept_and_each_to_gives_a_tensor_of_its_own(fake):
    got = moved(fake, Casting())
    assert_same([got.x, got.again, got.y], [MATRIX.T, MATRIX.T, torch.arange(4)])
    assert fake.holds(got.x) and fake.holds(got.y) and got.again is not got.x
