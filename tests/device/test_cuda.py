"""These need a GPU."""

import gc
import itertools
import time

import pytest
import torch
from support.data import Items, MiB, Patterns, as_is, assert_same
from support.fresh import run_fresh

from shmloader import make_loader
from shmloader._device.runtime import TorchRuntime, open_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("ring_bytes", [None, "1MiB"])
def test_non_blocking_copies_behind_a_busy_stream(pin_memory, ring_bytes):
    dataset = Patterns(128, MiB)
    loader = make_loader(dataset, 4, num_workers=2, pin_memory=pin_memory, ring_bytes=ring_bytes)
    work, copies = torch.rand(4096, 4096, device="cuda"), []
    for batch in loader:
        assert batch[0].is_pinned() == pin_memory
        work @ work  # Each copy runs after its source has been dropped.
        copies.append([tensor.to("cuda", non_blocking=True) for tensor in batch])
    torch.cuda.synchronize()
    dataset.check_epoch([tensor.cpu() for tensor in batch] for batch in copies)


def on_the_gpu(index):
    return torch.full((1000,), index, device="cuda")


def test_cuda_tensors_take_torchs_own_route():
    loader = make_loader(
        Items(on_the_gpu, 8),
        2,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
    seen = [(batch.is_cuda, batch[:, -1].tolist()) for batch in loader]
    assert seen == [(True, [index, index + 1]) for index in range(0, 8, 2)]


def mismatches(batch, expected):
    """On the current stream, behind a long kernel, with no wait on the CPU."""
    torch.cuda._sleep(5_000_000)
    rows, indices = batch
    return (rows != expected[indices.clamp(0, len(expected) - 1)]).sum()


def expected_rows(dataset):
    return torch.stack([dataset[index][0] for index in range(len(dataset))]).cuda()


@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, {"persistent_workers": True}], ids=str)
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_device_behind_a_busy_stream(options, on_a_side_stream):
    dataset = Patterns(256, MiB)
    expected = expected_rows(dataset)
    loader = make_loader(dataset, 4, device="cuda", **{"num_workers": 4} | options)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None):
        wrong = [mismatches(batch, expected) for batch in itertools.islice(loader, 9)]
        wrong += [mismatches(batch, expected) for batch in loader]
        assert (len(wrong), int(sum(wrong))) == (9 + 64, 0)


def wrong_values_with_late_copies(monkeypatch):
    """Our stream is the busy one here, so a batch is used at once and its source is read late."""
    usual = TorchRuntime.copy

    def copy(self, source):
        torch.cuda._sleep(20_000_000)
        return usual(self, source)

    monkeypatch.setattr(TorchRuntime, "copy", copy)
    dataset = Patterns(128, MiB)
    expected = expected_rows(dataset).split(4)
    loader = make_loader(dataset, 4, num_workers=4, device="cuda")
    wrong = [(rows != right).sum() for (rows, _), right in zip(loader, expected, strict=True)]
    return int(sum(wrong))


def test_device_with_late_copies(monkeypatch):
    assert wrong_values_with_late_copies(monkeypatch) == 0


def test_late_copies_show_a_missing_wait(monkeypatch):
    monkeypatch.setattr(TorchRuntime, "hand_over", lambda *_: None)
    assert wrong_values_with_late_copies(monkeypatch) > 0


def test_device_with_a_graph_captured_in_the_middle_of_an_epoch():
    dataset = Patterns(128, MiB)
    expected, graph = expected_rows(dataset), torch.cuda.CUDAGraph()
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for number, batch in enumerate(make_loader(dataset, 4, num_workers=4, device="cuda")):
        if number == 0:
            static = [tensor.clone() for tensor in batch]
            mismatches(static, expected)
        elif number == 3:
            with torch.cuda.graph(graph):
                time.sleep(0.3)  # Batches arrive meanwhile.
                wrong += mismatches(static, expected)
        elif number > 3:
            for place, tensor in zip(static, batch, strict=True):
                place.copy_(tensor)
            graph.replay()
    assert (number, int(wrong)) == (31, 0)


@pytest.mark.parametrize("persistent", [False, True])
def test_device_holds_three_batches_at_most(persistent):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    dataset = Patterns(40, 8 * MiB)
    loader = make_loader(dataset, 4, num_workers=4, persistent_workers=persistent, device="cuda")
    for _ in itertools.chain(loader, loader, loader):
        torch.cuda._sleep(50_000_000)
    assert torch.cuda.memory_reserved() - before <= 3 * 32 * MiB + 4 * MiB


def test_device_keeps_small_tensors_and_their_aliasing():
    def sample(index):
        base = torch.arange(100) + index
        many = {str(n): base[: n + 1].float().view(-1, 1) for n in range(8)}  # These are joined.
        return many | {"base": base, "tail": base[40:], "flag": base[0] > 9, "half": base.half()}

    for index, batch in enumerate(
        make_loader(Items(sample, 50), None, num_workers=2, device="cuda")
    ):
        assert batch["tail"].data_ptr() == batch["base"][40:].data_ptr()
        assert_same({name: it.cpu() for name, it in batch.items()}, sample(index))


class Tagged(torch.Tensor):
    pass


class Pair:
    def __init__(self, *tensors):
        self.tensors = tensors

    def pin_memory(self):
        return Pair(*(tensor.pin_memory() for tensor in self.tensors))

    def to(self, device, non_blocking=False):
        return Pair(*(tensor.to(device, non_blocking=non_blocking) for tensor in self.tensors))


def tensor_dict(rows):
    return pytest.importorskip("tensordict").TensorDict({"rows": rows}, batch_size=[len(rows)])


def graph(rows):
    return pytest.importorskip("torch_geometric.data").Data(rows)


# How to wrap a tensor, and how to get it back.
KINDS = {
    "object": (lambda rows: Pair(rows, rows + 1), lambda batch: batch.tensors[0]),
    "subclass": (lambda rows: rows.as_subclass(Tagged), lambda it: it.as_subclass(torch.Tensor)),
    "gradient": (lambda rows: rows.clone().requires_grad_(), torch.Tensor.detach),
    "coo": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    "csr": (torch.Tensor.to_sparse_csr, torch.Tensor.to_dense),
    "tensordict": (tensor_dict, lambda batch: batch["rows"]),
    "pyg": (graph, lambda batch: batch.x),
}


@pytest.mark.parametrize("kind", KINDS)
def test_no_kind_of_batch_waits_for_the_step_before_it(kind):
    (wrap, unwrap), rows = KINDS[kind], torch.rand(8, 256, 256)
    dataset, step, got = list(map(wrap, rows)), torch.cuda.Event(), []
    loader = make_loader(dataset, None, collate_fn=as_is, device="cuda")
    list(loader)  # Fills torch's caches: a new allocation may wait for the device.
    for batch in loader:
        assert not got or not step.query()
        got.append(batch)
        torch.cuda._sleep(200_000_000)
        step.record()
    assert all(type(it) is type(dataset[0]) and unwrap(it).is_cuda for it in got)
    assert_same([unwrap(it).cpu() for it in got], list(rows))


def test_staging_is_pinned_under_deterministic_algorithms():
    _, runtime = open_device("cuda")
    torch.use_deterministic_algorithms(True)
    try:
        with runtime.guard():
            assert runtime.pinned(MiB).is_pinned()
        dataset = Patterns(16, MiB)
        loader = make_loader(dataset, 4, num_workers=2, device="cuda")
        dataset.check_epoch([tensor.cpu() for tensor in batch] for batch in loader)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_workers_that_are_forked_after_cuda_has_started(options):
    """They inherit another iterator in mid-epoch, with its pinned memory and its events."""
    dataset = Patterns(32, MiB)
    expected = expected_rows(dataset)
    options = options | {"num_workers": 2, "multiprocessing_context": "fork"}
    outer = make_loader(dataset, 4, **options)
    inner = make_loader(dataset, 4, worker_init_fn=lambda _: gc.collect(), **options)
    wrong = []
    for number, batch in enumerate(outer):
        for each in itertools.chain([batch], inner if number in (1, 4) else []):
            wrong.append(mismatches([it.to("cuda", non_blocking=True) for it in each], expected))
    assert (len(wrong), int(sum(wrong))) == (3 * 8, 0)


def contexts_after_an_epoch_on_the_second_gpu():
    dataset = Patterns(16, MiB)
    loader = make_loader(dataset, 4, num_workers=2, device="cuda:1")
    assert [rows.device.index for rows, _ in loader] == [1] * 4
    assert torch.cuda.current_device() == 0
    return [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)]


def test_the_second_gpu_needs_no_context_on_the_first():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert run_fresh(contexts_after_an_epoch_on_the_second_gpu) == [False, True]


def device_of_the_first_batch():
    batches = iter(make_loader(range(4), num_workers=1, device="cuda", pin_memory=True))
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(last := torch.cuda.device_count() - 1)
    return next(batches).device.index == last


def test_cuda_means_the_device_that_is_current_at_the_first_batch():
    assert run_fresh(device_of_the_first_batch)
