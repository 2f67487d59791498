"""The offsets of the files that a forked worker has inherited.

A dataset that seeks and then reads needs an offset of its own, or other workers move it in between.
A dataset that reads on with no seek needs the shared offset, or each worker repeats the same data.
So a worker shares a file's offset until it first seeks to a fixed place in that file.
"""

import contextlib
import functools
import io
import os
from typing import Any

from shmloader import _core
from shmloader._os import files

_lseek = os.lseek
# By descriptor, the files whose offset this worker still shares.
_shared: dict[int, files.ReadOnlyFile] = {}


def share_until_a_seek(inherited: list[files.ReadOnlyFile]) -> None:
    _shared.clear()
    for file in inherited:
        # Python's descriptors close at exec. So this is a C library's, whose seeks we cannot see.
        if file.survives_exec and file.fd > 2:
            file.reopen()
        else:
            _shared[file.fd] = file
    if _shared and os.lseek is _lseek:
        # The classes are changed, because finding their instances would copy the trainer's heap.
        os.lseek = _seek_descriptor
        for cls in (io.FileIO, io.BufferedReader):
            _core.replace_method(cls, "seek", _watching(cls.seek))


def _watching(usual: Any) -> Any:
    @functools.wraps(usual)
    def seek(file: Any, position: Any, whence: Any = os.SEEK_SET, /) -> Any:
        raw = file.raw if isinstance(file, io.BufferedReader) else file
        if isinstance(raw, io.FileIO) and raw.fileno() in _shared:
            return _seek(functools.partial(usual, file), raw.fileno(), position, whence)
        return usual(file, position, whence)

    return seek


def _seek_descriptor(fd: int, position: int, whence: int, /) -> Any:
    return _seek(functools.partial(_lseek, fd), fd, position, whence)


def _seek(usual: Any, fd: int, position: Any, whence: Any) -> Any:
    if whence == os.SEEK_CUR or not (file := _shared.get(fd)):
        return usual(position, whence)
    if (position, whence) == (0, os.SEEK_SET) and file.is_open() and _rewind_from_the_end(fd):
        try:
            _shared.pop(fd, None)  # A buffered file passes the seek on to its raw file.
            return usual(position, whence)
        finally:
            _shared[fd] = file
    if _shared.pop(fd, None):
        file.reopen()
        usual(0, os.SEEK_END)  # This empties a buffer, which may hold bytes from anywhere.
    return usual(position, whence)


def _rewind_from_the_end(fd: int) -> bool:
    """A seek to 0 from the end is a reader that starts over. Only one worker at a time succeeds."""
    with contextlib.suppress(OSError):
        return _lseek(fd, -os.fstat(fd).st_size, os.SEEK_CUR) == 0
    return False
