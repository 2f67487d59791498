"""These need a GPU."""

import itertools
import time

import pytest
import torch
from support.data import Items, MiB, Patterns, assert_same
from support.fresh import run_fresh

from shmloader import make_loader
from shmloader._device.runtime import TorchRuntime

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
        with torch.cuda.stream(self._stream):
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


@pytest.mark.parametrize("call", ["hand_over", "query"])
def test_late_copies_show_a_missing_wait_and_a_source_that_is_freed_early(call, monkeypatch):
    monkeypatch.setattr(TorchRuntime, call, lambda *_: True)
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


def test_device_holds_three_batches_at_most():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    loader = make_loader(Patterns(40, 8 * MiB), 4, num_workers=4, device="cuda")
    for _ in itertools.chain(loader, loader, loader):
        torch.cuda._sleep(50_000_000)
    assert torch.cuda.memory_reserved() - before <= 3 * 32 * MiB + 4 * MiB


def test_device_keeps_small_tensors_and_their_aliasing():
    def sample(index):
        base = torch.arange(100) + index
        return {"base": base, "tail": base[40:], "flag": torch.tensor(True), "half": base.half()}

    for index, batch in enumerate(
        make_loader(Items(sample, 50), None, num_workers=2, device="cuda")
    ):
        assert batch["tail"].data_ptr() == batch["base"][40:].data_ptr()
        assert_same({name: it.cpu() for name, it in batch.items()}, sample(index))


def device_of_the_first_batch():
    batches = iter(make_loader(range(4), num_workers=1, device="cuda", pin_memory=True))
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(last := torch.cuda.device_count() - 1)
    return next(batches).device.index == last


def test_cuda_means_the_device_that_is_current_at_the_first_batch():
    assert run_fresh(device_of_the_first_batch)
