"""Groups tensors by the bytes that they cover, so that a copy keeps their strides and aliasing."""

import collections
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, strided

# A region starts at a multiple of this in its storage, which suits a view of any dtype.
_ALIGNMENT = 16


@dataclass
class Region:
    """Bytes `start` to `end` of one storage, and the views of them, each by its original's id."""

    storage: torch.UntypedStorage
    start: int
    end: int
    views: dict[int, torch.Tensor]

    @property
    def size(self) -> int:
        return self.end - self.start

    @functools.cached_property
    def bytes(self) -> torch.Tensor:
        empty = torch.empty(0, dtype=torch.uint8, device="cpu")
        return empty.set_(self.storage, self.start, (self.size,), (1,))

    def views_over(self, moved: torch.Tensor) -> dict[int, torch.Tensor]:
        """`moved` has the bytes, in a storage of its own."""
        storage, device = moved.untyped_storage(), moved.device
        return {
            key: torch.empty(0, dtype=view.dtype, device=device).set_(
                storage,
                view.storage_offset() - self.start // view.element_size(),
                view.shape,
                view.stride(),
            )
            for key, view in self.views.items()
        }


def is_plain(value: Any) -> bool:
    """Whether bytes, a dtype, a shape and strides are all there is to it."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout is strided
        and not (value.is_nested or value.is_quantized or value.requires_grad)
        and not (value.is_conj() or value.is_neg())
        and value.numel() > 0
    )


def _region(key: int, tensor: torch.Tensor) -> Region:
    first, width = int(tensor.storage_offset()), tensor.element_size()
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return Region(tensor.untyped_storage(), first * width, (last + 1) * width, {key: tensor})


def sort_out(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[Region]]:
    """The plain tensors that are contiguous and share no storage, and regions for the others."""
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    if len(set(storages)) == len(tensors) and all(map(torch.Tensor.is_contiguous, tensors)):
        return tensors, []
    alone: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    users = collections.Counter(storages)
    for tensor, storage in zip(tensors, storages, strict=True):
        (alone if users[storage] == 1 and tensor.is_contiguous() else others).append(tensor)
    return alone, _regions_of(others)


def _regions_of(tensors: list[torch.Tensor]) -> list[Region]:
    alone = [_region(id(tensor), tensor) for tensor in tensors]
    regions: list[Region] = []
    for region in sorted(alone, key=lambda it: (it.storage.data_ptr(), it.start)):
        last = regions[-1] if regions else None
        if last and last.storage is region.storage and region.start < last.end:
            last.end = max(last.end, region.end)
            last.views.update(region.views)
        else:
            regions.append(region)
    return [part for region in regions for part in _without_gaps(region)]


def _without_gaps(region: Region) -> list[Region]:
    """As on the ring, views that are mostly gaps, such as columns, each get memory of their own."""
    if region.size > 2 * sum(view.nbytes for view in region.views.values()):
        return [_region(key, view.contiguous()) for key, view in region.views.items()]
    if len(region.views) > 1:
        region.start -= region.start % _ALIGNMENT
    return [region]
