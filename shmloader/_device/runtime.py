"""All that we ask of a device that has streams. No thread of ours may ask."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

from shmloader._errors import ShmLoaderError

T = TypeVar("T")

# What torch's module for a device has, if the device has streams.
_STREAM_NAMES = ("Stream", "Event", "device", "current_stream", "set_stream")


class Runtime(Protocol):
    """Work is queued on a stream, and runs at some later time."""

    def is_capturing(self) -> bool:
        """Whether a graph is being captured on the caller's stream. Any other call may spoil it."""

    def guard(self) -> AbstractContextManager[Any]:
        """Makes our device the current one. All the calls below need that."""

    def pinned(self, size: int) -> torch.Tensor:
        """So many bytes, which nothing has written."""

    def consumer(self) -> Any:
        """The caller's current stream."""

    def on_our_stream(self, work: Callable[[], T], consumer: Any) -> T:
        """Call `work`, which may use `copy` and `split`. Then `consumer` is current again."""

    def copy(self, source: torch.Tensor) -> torch.Tensor:
        """A copy on the device of a contiguous tensor in pinned memory."""

    def split(self, joined: torch.Tensor, models: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copies of the runs of `joined`, each with a storage of its own and its model's shape."""

    def record(self, consumer: Any = None) -> Any:
        """An event that passes when the work so far has run: on `consumer`, or on our stream."""

    def query(self, event: Any) -> bool: ...

    def wait(self, event: Any) -> None: ...

    def hand_over(self, event: Any, tensors: Iterable[torch.Tensor], consumer: Any) -> None:
        """Have `consumer` wait for `event`, and be free to use `tensors`."""


def parse_device(given: Any) -> str:
    """The option as text. This starts no device."""
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must be such as 'cuda' or 'cuda:1', but got {given!r}: {error}"
        ) from None
    if device.type == "cuda" and not torch.backends.cuda.is_built():
        raise ValueError(
            f"there is no device {str(device)!r}: torch {torch.__version__} has no CUDA"
        )
    return str(device)


def open_device(name: str) -> tuple[torch.device, Runtime | None]:
    """The device that `name` means now, and its runtime if it has streams."""
    try:
        device = torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ShmLoaderError(f"cannot put batches on device {name!r}: {reason}") from error
    return device, _runtime_of(device)


@functools.cache  # Memory that was freed on one stream is of no use to another.
def _runtime_of(device: torch.device) -> Runtime | None:
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    has_streams = all(hasattr(module, it) for it in _STREAM_NAMES)
    return TorchRuntime(device, module) if has_streams else None


class TorchRuntime:
    """`module` is such as `torch.cuda`."""

    def __init__(self, device: torch.device, module: Any) -> None:
        self._device, self._module = device, module
        self._stream = module.Stream(device)
        # By default, CUDA spins while it waits for an event.
        self._event_options = {"blocking": True} if device.type == "cuda" else {}

    def guard(self) -> Any:
        # Setting a stream sets its device, and creates a context there. So we set only streams of
        # our own device. The guard goes back to the caller's device, and creates no context on it.
        return self._module.device(self._device.index)

    def pinned(self, size: int) -> torch.Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        # `empty` would now fill the buffer. A storage grows unfilled, through its own allocator.
        buffer = torch.empty(0, dtype=torch.uint8, device="cpu", pin_memory=True)
        storage = buffer.untyped_storage()
        storage.resize_(size)
        return buffer.set_(storage)

    def is_capturing(self) -> bool:
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())

    def consumer(self) -> Any:
        return self._module.current_stream(self._device.index)

    def on_our_stream(self, work: Callable[[], T], consumer: Any) -> T:
        # Not `torch.cuda.stream`, which looks the current stream and device up again.
        try:
            self._module.set_stream(self._stream)
            return work()
        finally:
            self._module.set_stream(consumer)

    def copy(self, source: torch.Tensor) -> torch.Tensor:
        return source.to(self._device, non_blocking=True, copy=True)

    def split(self, joined: torch.Tensor, models: list[torch.Tensor]) -> list[torch.Tensor]:
        parts = [torch.empty_like(model, device=self._device) for model in models]
        # Only with `out` does CUDA do this in one kernel.
        sizes = list(map(torch.Tensor.numel, models))
        torch.split_with_sizes_copy(joined, sizes, out=list(map(torch.Tensor.flatten, parts)))
        return parts

    def record(self, consumer: Any = None) -> Any:
        event = self._module.Event(**self._event_options)
        event.record(self._stream if consumer is None else consumer)
        return event

    def query(self, event: Any) -> bool:
        return bool(event.query())

    def wait(self, event: Any) -> None:
        event.synchronize()

    def hand_over(self, event: Any, tensors: Iterable[torch.Tensor], consumer: Any) -> None:
        consumer.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(consumer)
