"""Shares a dataset's storages with workers that do not fork.

A storage is moved, once, into a block of a segment that the trainer and the workers all map shared.
So each sees the others' writes, as on stock. The storage owns its block, and so does each
`SharedStorages` whose workers use it. A storage that cannot be moved gets a block with a copy.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shmloader import _core
from shmloader._compat import mp
from shmloader._compat import storages as torch_storages
from shmloader._compat.tensors import is_live_shared
from shmloader._dataset.files import (
    UNIT_BYTES,
    Call,
    MappedFile,
    aligned,
    by_file,
    map_shared,
)
from shmloader._errors import SegmentError
from shmloader._os import backing, limits, processes

# The attribute in which a moved storage keeps its block.
_BLOCK = "_shmloader_block"
# The attribute in which a batch's storage keeps its lease. The native decoder sets it.
_LEASE = "_shmloader_memory"
# The attribute in which a moved storage keeps its old memory, if an array may point there.
_MAPPED = "_shmloader_is_shared"
_OLD_MEMORY = "_shmloader_old_memory"
# Leaves room for later starts, so that a dataset which grows a little each epoch needs few files.
_LEAST_CAPACITY = 8 << 20
# A forkserver takes a worker's descriptors in one message, which holds 253. We need some too.
_FORKSERVER_DESCRIPTORS = 220
_SPARE_DESCRIPTORS = 32


class _Allocator:
    """One for the process. Hold `lock` to use it, and to move a storage."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._unfilled: weakref.ref[_core.StorageSegment] | None = None

    def allocate(self, size: int, to_come: int) -> _core.StorageBlock:
        """`to_come` counts this block and the others that are meant for the same file."""
        segment = self._unfilled() if self._unfilled else None
        most = backing.largest_capacity()
        if segment and segment.room() >= (to_come if to_come <= most else aligned(size)):
            # If this fails a new file may work: `ulimit -f` is per file, and other folders exist.
            with contextlib.suppress(SegmentError):
                return segment.allocate(size)
        capacity = max(min(max(to_come, _LEAST_CAPACITY), most), size)
        file, _ = backing.create_segment(size, capacity)
        segment = _core.StorageSegment(file.fileno(), capacity, UNIT_BYTES)
        block = segment.allocate(size)
        if segment.room():
            self._unfilled = weakref.ref(segment)
        return block


_allocator = _Allocator()


def _renew_allocator() -> None:
    global _allocator
    _allocator = _Allocator()


processes.after_fork_in_child(_renew_allocator)


class SharedStorages:
    """The blocks that one iterator's workers map. It must outlive those workers."""

    def __init__(self) -> None:
        self._blocks: dict[StorageWeakRef, _core.StorageBlock] = {}
        self.refusal = ""

    def share(self, storages: list[torch.UntypedStorage], tensors: list[torch.Tensor]) -> list[Any]:
        """For each storage, what unpickles as it in one new worker, or None if there is no room.

        `tensors` are those that the dataset is known to hold.
        """
        keys = list(map(StorageWeakRef, storages))
        with _allocator.lock:
            new = {k: s for k, s in zip(keys, storages, strict=True) if k not in self._blocks}
            self._find_blocks(new, tensors)
        files: dict[_core.StorageSegment, MappedFile] = {}
        shared: list[Any] = []
        for key, storage in zip(keys, storages, strict=True):
            if block := self._blocks.get(key):
                if (segment := block.segment) not in files:
                    files[segment] = MappedFile(segment, segment.used(), map_shared)
                shared.append(
                    Call(_shared_storage_over, files[segment].part(block.offset, block.size))
                )
            else:
                shared.append(storage if is_live_shared(storage) else None)
        return shared

    def refresh(self) -> None:
        """Bring up to date each block that is only a copy of its storage.

        That includes a block from which `share_memory_()` has since moved its storage away.
        """
        with _allocator.lock:
            for key, block in self._blocks.items():
                storage = torch_storages.storage_of(key)
                if storage is not None and not block.starts_at(storage.data_ptr()):
                    _copy(storage, block)

    def _find_blocks(
        self, storages: dict[StorageWeakRef, torch.UntypedStorage], tensors: list[torch.Tensor]
    ) -> None:
        elsewhere = {}
        for key, storage in storages.items():
            block = getattr(storage, _BLOCK, None)
            if block and block.starts_at(storage.data_ptr()):
                self._blocks[key] = block
            elif block or not is_live_shared(storage):
                elsewhere[key] = storage
        lent = torch_storages.possibly_lent(elsewhere.values(), tensors)
        for storage in elsewhere.values():
            if id(storage) not in lent:
                vars(storage).pop(_BLOCK, None)

        # A shared storage here is a mapped file, and moving it would separate it from that file.
        movable = {id(s): s for s in elsewhere.values() if not s.is_shared()}
        if torch_storages.can_swap():
            lent |= torch_storages.possibly_exported(movable.values(), tensors)
        else:
            # share_memory_() would free the memory under an array.
            _share_as_stock([s for s in movable.values() if id(s) not in lent], storages.values())
            movable.clear()
        private = [item for item in elsewhere.items() if not is_live_shared(item[1])]
        for group in by_file(private, lambda item: item[1].nbytes()):
            to_come = sum(aligned(storage.nbytes()) for _, storage in group)
            for key, storage in group:
                try:
                    self._blocks[key] = block = _allocator.allocate(storage.nbytes(), to_come)
                except SegmentError as error:
                    self.refusal = str(error)
                else:
                    _copy(storage, block)
                    if id(storage) in movable:
                        # If share_memory_() later moves the storage away, this attribute keeps the
                        # block alive for any NumPy array that points into it.
                        setattr(storage, _BLOCK, block)
                        _move(storage, storage_over(block), keep_old=id(storage) in lent)
                to_come -= aligned(storage.nbytes())


def storage_over(memory: Any) -> torch.UntypedStorage:
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _shared_storage_over(memory: Any) -> torch.UntypedStorage:
    setattr(storage := storage_over(memory), _MAPPED, True)
    return storage


def is_mapped_shared(tensor: torch.Tensor) -> bool:
    """In a worker: whether it lies in the trainer's memory, though `is_shared()` is False."""
    return hasattr(tensor.untyped_storage(), _MAPPED)


def _move(storage: torch.UntypedStorage, copy: torch.UntypedStorage, keep_old: bool) -> None:
    """Put the storage in the memory of `copy`, which gets the storage's old memory in return."""
    if keep_old:
        setattr(storage, _OLD_MEMORY, copy)
    torch_storages.swap_memory(storage, copy)
    if not keep_old:
        # If the storage came from a batch, its lease on that loader's arena can now end.
        vars(storage).pop(_LEASE, None)


def _copy(storage: torch.UntypedStorage, block: _core.StorageBlock) -> None:
    # The storage may have been resized since the block was made.
    if size := min(storage.nbytes(), block.size):
        storage_over(block)[:size].copy_(storage[:size])


def _share_as_stock(
    movable: list[torch.UntypedStorage], everything: Iterable[torch.UntypedStorage]
) -> None:
    """Share each storage in torch's own way, if all of them fit.

    Where /dev/shm is too small, stock fails, or dies of SIGBUS.
    """
    if not movable:
        return
    with contextlib.suppress(OSError, RuntimeError):
        size = sum(aligned(s.nbytes()) for s in movable)
        if sys.platform == "linux" and size > (backing.dev_shm()["free_bytes"] or 0):
            return
        by_descriptor = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
        if by_descriptor and not _enough_descriptors(len(movable), everything):
            return
        for storage in movable:
            storage.share_memory_()


def _enough_descriptors(more: int, everything: Iterable[torch.UntypedStorage]) -> bool:
    if mp.is_starting_through_forkserver():
        already = sum(map(is_live_shared, everything))
        if already + more > _FORKSERVER_DESCRIPTORS:
            return False
    return limits.can_open(more + _SPARE_DESCRIPTORS)
