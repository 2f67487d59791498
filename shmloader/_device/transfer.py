"""One batch on its way to a device: staged in pinned memory, then started, then finished."""

import ctypes
from concurrent.futures import Executor
from typing import Any

import torch

from shmloader._device.containers import map_tensors
from shmloader._device.regions import Region, is_plain, plainly_to, regions_of
from shmloader._device.runtime import Runtime

# All smaller regions of a batch go in one copy.
_SMALL_BYTES = 64 << 10
# Staging less than this takes no longer than handing it to a thread.
_THREAD_BYTES = 512 << 10


def _plain_tensors(batch: Any) -> list[torch.Tensor]:
    """Keep the list while their ids are in use: a mapping may make its values as it is read."""
    found: list[Any] = []
    map_tensors(batch, lambda value: found.append(value) or value)  # type: ignore[func-returns-value]
    return list(filter(is_plain, found))


def _with_moved(batch: Any, moved: dict[int, torch.Tensor], device: torch.device) -> Any:
    return map_tensors(
        batch, lambda it: moved[id(it)] if id(it) in moved else plainly_to(it, device)
    )


def move_now(batch: Any, device: torch.device) -> Any:
    """For a device with no streams."""
    moved: dict[int, torch.Tensor] = {}
    tensors = _plain_tensors(batch) if device.type != "cpu" else []
    for region in regions_of(tensors):
        [view, *others] = region.views.values()
        if others or view.nbytes != region.size:  # `to` would lose the aliasing or the strides.
            moved |= region.views_over(region.bytes().to(device))
    return _with_moved(batch, moved, device)


def _stage(regions: list[Region], pinned: torch.Tensor) -> None:
    """This makes no call to the device, and holds no GIL as it copies."""
    address = pinned.data_ptr()
    for region in regions:
        ctypes.memmove(address, region.address, region.size)
        address += region.size


class Transfer:
    def __init__(self, batch: Any, runtime: Runtime, helper: Executor | None) -> None:
        self._batch, self._runtime = batch, runtime
        self._tensors = _plain_tensors(batch)
        regions = regions_of(self._tensors)
        self._small = [it for it in regions if it.size < _SMALL_BYTES]
        self._large = [it for it in regions if it.size >= _SMALL_BYTES]
        staged = self._small + self._large
        size = sum(region.size for region in staged)
        # What the copies read. It must stay alive until `event` has passed.
        self.pinned = runtime.pinned(size) if size else torch.empty(0, device="cpu")
        self._staging = None
        if helper and size >= _THREAD_BYTES:
            self._staging = helper.submit(_stage, staged, self.pinned)
        else:
            _stage(staged, self.pinned)
        self.event: Any = None
        self._on_device: list[torch.Tensor] = []

    @property
    def is_staged(self) -> bool:
        return self._staging is None or self._staging.done()

    def start(self) -> None:
        if self._staging:
            self._staging.result()
        runtime, sizes = self._runtime, [region.size for region in self._small]
        moved, at = [], sum(sizes)
        if sizes:
            joined = runtime.copy(self.pinned[:at])
            moved = runtime.split(joined, sizes) if len(sizes) > 1 else [joined]
        for region in self._large:
            moved.append(runtime.copy(self.pinned[at : at + region.size]))
            at += region.size
        self._on_device, self.event = moved, runtime.record()

    def finish(self, device: torch.device) -> Any:
        self._runtime.hand_over(self.event, self._on_device)
        moved: dict[int, torch.Tensor] = {}
        regions = self._small + self._large
        for region, on_device in zip(regions, self._on_device, strict=True):
            moved |= region.views_over(on_device)
        return _with_moved(self._batch, moved, device)
