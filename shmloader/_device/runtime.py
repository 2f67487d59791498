"""All that we ask of a device that has streams. No thread of ours may ask."""

import functools
from typing import Any, Protocol

import torch

from shmloader._errors import ShmLoaderError


class Runtime(Protocol):
    """Work is queued on our own stream, and runs at some later time. All tensors are of bytes."""

    def pinned(self, size: int) -> torch.Tensor: ...

    def is_capturing(self) -> bool:
        """Whether a graph is being captured on the caller's stream. Any other call may spoil it."""

    def copy(self, source: torch.Tensor) -> torch.Tensor:
        """A copy on the device of some pinned bytes."""

    def split(self, joined: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Copies on the device, each in a storage of its own."""

    def record(self) -> Any:
        """An event that passes when the work so far on our stream has run."""

    def record_consumer(self) -> Any:
        """The same for the caller's current stream."""

    def query(self, event: Any) -> bool: ...

    def wait(self, event: Any) -> None: ...

    def hand_over(self, event: Any, tensors: list[torch.Tensor]) -> None:
        """Have the caller's current stream wait for `event`, and be free to use `tensors`."""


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
    has_streams = all(hasattr(module, it) for it in ("Stream", "Event", "stream", "current_stream"))
    return TorchRuntime(device, module) if has_streams else None


class TorchRuntime:
    """`module` is such as `torch.cuda`."""

    def __init__(self, device: torch.device, module: Any) -> None:
        self._device, self._module = device, module
        self._stream = module.Stream(device)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def is_capturing(self) -> bool:
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())

    def copy(self, source: torch.Tensor) -> torch.Tensor:
        with self._module.stream(self._stream):
            place = torch.empty(len(source), dtype=torch.uint8, device=self._device)
            return place.copy_(source, non_blocking=True)

    def split(self, joined: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        with self._module.stream(self._stream):
            parts = [joined.new_empty(size) for size in sizes]
            # Only with `out` does CUDA do this in one kernel.
            torch.split_with_sizes_copy(joined, sizes, out=parts)
        return parts

    def record(self) -> Any:
        return self._event_on(self._stream)

    def record_consumer(self) -> Any:
        return self._event_on(self._module.current_stream(self._device))

    def _event_on(self, stream: Any) -> Any:
        # By default, CUDA spins while it waits for an event.
        event = self._module.Event(**{"blocking": True} if self._device.type == "cuda" else {})
        event.record(stream)
        return event

    def query(self, event: Any) -> bool:
        return bool(event.query())

    def wait(self, event: Any) -> None:
        event.synchronize()

    def hand_over(self, event: Any, tensors: list[torch.Tensor]) -> None:
        consumer = self._module.current_stream(self._device)
        consumer.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(consumer)
