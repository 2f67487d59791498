"""Brings the trainer's writes to the pages of a dataset that a worker has written too.

A worker maps the dataset's storages copy-on-write, so that workers which fill a scratch tensor do
not spoil each other's samples. A page shows every write of the trainer at once, until the worker
writes to it. From then on, the worker looks as each epoch starts whether the trainer has changed
the file there, and if so takes the trainer's bytes.
"""

from __future__ import annotations

import mmap
import os
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmloader import _core

_CHUNK_BYTES = 64 << 10
# In an entry of /proc/self/pagemap.
_PRESENT_OR_SWAPPED, _OF_A_FILE = 3 << 62, 1 << 61


@dataclass
class _Chunk:
    block: int  # The offset of the storage that it is a part of.
    start: int
    end: int
    checksum: int  # Of the file's bytes, when the worker last looked.


@dataclass
class _File:
    fd: int
    memory: weakref.ref[mmap.mmap]
    chunks: list[_Chunk] = field(default_factory=list)


# In a worker, by inode.
_files: dict[int, _File] = {}


def inode_of(block: _core.StorageBlock) -> int:
    return os.fstat(block.segment.fileno()).st_ino


def map_in_worker(inherited: Any, size: int) -> memoryview:
    fd = inherited.detach()
    os.set_inheritable(fd, False)
    memory = mmap.mmap(fd, size, access=mmap.ACCESS_COPY)
    weakref.finalize(memory, os.close, fd).atexit = False
    _files[os.fstat(fd).st_ino] = _File(fd, weakref.ref(memory))
    return memoryview(memory)


class FirstEpoch:
    """Tells a persistent worker what the files hold to begin with."""

    def __init__(self, blocks: list[_core.StorageBlock]) -> None:
        self._chunks: dict[int, list[tuple[int, int, int, int]]] = {}
        for block in blocks:
            data, chunks = memoryview(block), self._chunks.setdefault(inode_of(block), [])
            for at in range(0, block.size, _CHUNK_BYTES):
                chunk, start = data[at : at + _CHUNK_BYTES], block.offset + at
                chunks.append((block.offset, start, start + len(chunk), zlib.crc32(chunk)))

    def apply(self) -> None:
        for inode in self._chunks.keys() & _files.keys():
            _files[inode].chunks = [_Chunk(*chunk) for chunk in self._chunks[inode]]


@dataclass
class LaterEpoch:
    """`rewritten` has the inode and offset of each storage that torch saw the trainer write to.

    Such a write may leave the file's bytes as they were, as when it clears a worker's cache.
    """

    rewritten: set[tuple[int, int]]

    def apply(self) -> None:
        for inode, file in _files.items():
            if (memory := file.memory()) is None:
                continue
            for chunk in _maybe_written(memory, file.chunks):
                data = os.pread(file.fd, chunk.end - chunk.start, chunk.start)
                before, chunk.checksum = chunk.checksum, zlib.crc32(data)
                changed = chunk.checksum != before or (inode, chunk.block) in self.rewritten
                if changed and memory[chunk.start : chunk.end] != data:
                    memory[chunk.start : chunk.end] = data


def _maybe_written(memory: mmap.mmap, chunks: list[_Chunk]) -> list[_Chunk]:
    """The chunks with a page that has become this process's own. All, where /proc does not say."""
    first_page = np.frombuffer(memory, np.uint8).ctypes.data // mmap.PAGESIZE
    pages = -(-len(memory) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * pages, 8 * first_page), "u8")
    except OSError:
        return chunks
    if len(entries) < pages:
        return chunks
    own = (entries & np.uint64(_PRESENT_OR_SWAPPED) != 0) & (entries & np.uint64(_OF_A_FILE) == 0)
    if not own.any():
        return []
    return [c for c in chunks if own[c.start // mmap.PAGESIZE : -(-c.end // mmap.PAGESIZE)].any()]
