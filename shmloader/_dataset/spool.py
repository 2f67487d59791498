"""Carries bytes to one new process, through a file that shrinks as it is read.

In multiprocessing's pipe, a long message would block the trainer until the worker had
imported torch, and for ever if the worker died first. The file holds the bytes in chunks, the last
chunk first. So the reader can cut off what it has read, and nothing is ever held twice.
"""

import io
from typing import IO, Any

from shmloader import _core
from shmloader._compat.mp import Inherited
from shmloader._errors import SegmentError
from shmloader._os import backing

_CHUNK_BYTES = 1 << 20


class Spool:
    """Write the data from its end to its start. In the new process, a spool unpickles as a file."""

    def __init__(self) -> None:
        self._file: Any = None
        self._size = 0
        # The size of each chunk that is in the file, and the bytes of each that found no room.
        self._chunks: list[int | bytes] = []

    def prepend(self, data: memoryview) -> None:
        for start in reversed(range(0, len(data), _CHUNK_BYTES)):
            chunk = data[start : start + _CHUNK_BYTES]
            try:
                self._write(chunk)
                self._chunks.append(len(chunk))
            except SegmentError:
                self._chunks.append(bytes(chunk))

    def _write(self, chunk: memoryview) -> None:
        if self._file is None:
            self._file, _ = backing.create_segment(len(chunk), backing.largest_capacity())
        else:
            self._file.commit(self._size + len(chunk))
        self._file.write(self._size, chunk)
        self._size += len(chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self._file and Inherited(self._file.fileno()), self._size, self._chunks)


def _open(file: Inherited | None, size: int, chunks: list[int | bytes]) -> IO[bytes]:
    segment = None
    if file:
        segment = _core.open_segment(file.fd)
        _core.close_handle(file.fd)
    return io.BufferedReader(_Reader(segment, size, chunks))


class _Reader(io.RawIOBase):
    def __init__(self, segment: _core.Segment | None, size: int, chunks: list[int | bytes]) -> None:
        self._segment, self._size, self._chunks = segment, size, chunks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and self._chunks:
            self._unread = memoryview(self._next_chunk())
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def _next_chunk(self) -> bytes:
        chunk = self._chunks.pop()
        if isinstance(chunk, bytes):
            return chunk
        assert self._segment
        self._size -= chunk
        data = self._segment.read(self._size, chunk)
        self._segment.discard_end(self._size, chunk)
        return data

    def close(self) -> None:
        self._segment = None
        super().close()
