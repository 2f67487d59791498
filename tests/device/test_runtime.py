"""TorchRuntime on the CPU, over a module that takes notes."""

import contextlib
import types

import pytest
import torch
from support.data import KiB, MiB, assert_same

from shmloader import make_loader
from shmloader._device import runtime


class Cuda:
    """Two devices, which get their contexts as in torch.cuda. Device 0 is current at first."""

    def __init__(self):
        self.notes, self.contexts, self.current = [], set(), 0
        self.streams = [self.Stream(torch.device("cpu", index)) for index in (0, 1)]

    def Stream(self, device):
        def wait_event(event):
            self.notes.append((stream, "waits for", event.stream))

        stream = types.SimpleNamespace(index=device.index, wait_event=wait_event)
        return stream

    def Event(self):
        event = types.SimpleNamespace(query=self.use, synchronize=self.use)
        event.record = lambda stream: setattr(event, "stream", stream)
        return event

    def use(self):
        self.contexts.add(self.current)
        return True

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield self.use()
        finally:
            self.current = before

    def current_stream(self, index):
        return self.streams[index]

    def set_stream(self, stream):
        self.streams[stream.index], self.current = stream, stream.index
        self.notes.append((stream, "is set"))
        self.use()


@pytest.fixture
def cuda(monkeypatch):
    cuda, device, empty = Cuda(), torch.device("cpu", 1), torch.empty
    cuda.runtime = runtime.TorchRuntime(device, cuda)
    monkeypatch.setattr(runtime, "open_device", lambda name: (device, cuda.runtime))
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=None, **kw: empty(*args, **kw))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: cuda.notes.append(stream))
    return cuda


def test_our_stream_is_entered_once_and_the_consumer_waits_for_it(cuda):
    small = [torch.rand(shape) for shape in [(), (3,), (2, 2), (1, 4, 1), (5,)]]
    batch = [*small, torch.arange(4), torch.rand(64 * KiB)]
    [got] = make_loader([batch], collate_fn=max, device="cpu")
    assert_same(got, batch)
    assert [it.untyped_storage().nbytes() for it in got] == [it.nbytes for it in batch]
    ours, current = cuda.runtime._stream, cuda.streams[1]
    order = [(ours, "is set"), (current, "is set"), (current, "waits for", ours)]
    assert cuda.notes == order + [current] * len(batch)


def test_no_other_device_gets_a_context(cuda):
    loader = make_loader(torch.rand(6, 2), device="cpu")
    assert [cuda.current for _ in range(2) for _ in loader] == [0] * 12
    assert cuda.contexts == {1}


def test_a_failed_copy_leaves_the_callers_stream_and_device(cuda, monkeypatch):
    def full(source):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(cuda.runtime, "copy", full)
    before = cuda.streams.copy()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        list(make_loader(torch.rand(1, 2), device="cpu"))
    assert (cuda.streams, cuda.current) == (before, 0)


def test_deterministic_algorithms_fill_no_staging_buffer(cuda):
    size = 64 * MiB  # malloc takes so much from the system, so it has no bytes of an earlier use.
    torch._C._set_deterministic_algorithms(True)  # The public function imports the compiler.
    try:
        assert torch.empty(1, dtype=torch.uint8).item() == 255
        buffer = cuda.runtime.pinned(size)
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert (buffer.shape, buffer.dtype) == ((size,), torch.uint8)
    assert buffer[size // 2] != 255
