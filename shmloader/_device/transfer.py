"""One batch on its way to a device: staged in pinned memory, then started, then finished."""

import ctypes
import functools
from concurrent.futures import Executor
from typing import Any

import torch

from shmloader import _native
from shmloader._device.containers import Contents
from shmloader._device.kinds import keep_whole, take_apart
from shmloader._device.regions import sort_out
from shmloader._device.runtime import Runtime

# Smaller tensors of one dtype go in one copy, and are split on the device.
_SMALL_BYTES = 64 << 10
# But not so few: a split sends a table and launches a kernel, so it saves no calls for them.
_FEW = 4
# Staging less than this takes no longer than handing it to a thread.
_THREAD_BYTES = 512 << 10
# Each copy starts at a multiple of this in the pinned buffer, which suits any dtype.
_ALIGNMENT = 64


def _memmove_each(copies: list[tuple[int, int, int]]) -> None:
    for copy in copies:
        ctypes.memmove(*copy)


# The compiled one lets go of the GIL only once. Each time that a staging thread takes the GIL back,
# it holds up the training thread.
_memmove_all = _native.core.memmove_all if _native.IS_LOADED else _memmove_each


def move_now(batch: Any, device: torch.device) -> Any:
    """For a device with no streams."""
    contents = Contents(batch, functools.partial(keep_whole, device))
    alone, regions = sort_out(contents.tensors) if device.type != "cpu" else (contents.tensors, [])
    moved = {id(tensor): tensor.to(device) for tensor in alone}
    for region in regions:  # `to` would lose the aliasing or the strides.
        moved |= region.views_over(region.bytes.to(device))
    return contents.rebuilt(moved)


def _grouped(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The tensors of each copy. Large ones come first, and travel while we start the rest."""
    groups: list[list[torch.Tensor]] = []
    small: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.nbytes >= _SMALL_BYTES:
            groups.append([tensor])
        else:
            small.setdefault(tensor.dtype, []).append(tensor)
    for group in small.values():
        if len(group) > _FEW:
            groups.append(group)
        else:
            for tensor in group:
                groups.append([tensor])
    return groups


def _stage(groups: list[list[torch.Tensor]], starts: list[int], pinned: torch.Tensor) -> None:
    """This makes no call to the device."""
    base, copies = pinned.data_ptr(), []
    for group, start in zip(groups, starts, strict=True):
        address = base + start
        for tensor in group:
            copies.append((address, tensor.data_ptr(), size := tensor.nbytes))
            address += size
    _memmove_all(copies)


class Transfer:
    def __init__(
        self, batch: Any, device: torch.device, runtime: Runtime, helper: Executor | None
    ) -> None:
        self._runtime = runtime
        self._contents = Contents(batch, functools.partial(take_apart, device))
        alone, self._regions = sort_out(self._contents.tensors)
        self._groups = _grouped(alone + [region.bytes for region in self._regions])
        self._starts, size = [], 0
        for group in self._groups:
            self._starts.append(size)
            for tensor in group:
                size += tensor.nbytes
            size += -size % _ALIGNMENT
        # What the copies read. It must stay alive until `event` has passed.
        self.pinned = runtime.pinned(size) if size else torch.empty(0, device="cpu")
        self._staging = None
        if helper and size >= _THREAD_BYTES:
            self._staging = helper.submit(_stage, self._groups, self._starts, self.pinned)
        else:
            _stage(self._groups, self._starts, self.pinned)
        self.event: Any = None
        self._on_device: dict[int, torch.Tensor] = {}  # By the id of the original.

    @property
    def is_staged(self) -> bool:
        return self._staging is None or self._staging.done()

    def start(self, consumer: Any) -> None:
        """`consumer` is the current stream."""
        if self._staging:
            self._staging.result()
        self._on_device = self._runtime.on_our_stream(self._copy, consumer)
        self.event = self._runtime.record()

    def _copy(self) -> dict[int, torch.Tensor]:
        runtime, on_device = self._runtime, {}
        typed = {torch.uint8: self.pinned}
        for group, start in zip(self._groups, self._starts, strict=True):
            first = group[0]
            if (buffer := typed.get(dtype := first.dtype)) is None:
                buffer = typed[dtype] = self.pinned.view(dtype)
            offset = start // dtype.itemsize
            if len(group) == 1:
                source = buffer.as_strided(first.shape, first.stride(), offset)
                on_device[id(first)] = runtime.copy(source)
            else:
                joined = runtime.copy(buffer[offset : offset + sum(map(torch.Tensor.numel, group))])
                on_device.update(zip(map(id, group), runtime.split(joined, group), strict=True))
        return on_device

    def finish(self, consumer: Any) -> Any:
        self._runtime.hand_over(self.event, self._on_device.values(), consumer)
        moved = self._on_device.copy()
        for region in self._regions:
            moved |= region.views_over(moved[id(region.bytes)])
        return self._contents.rebuilt(moved)
