"""The files that a process has open or mapped, and how another process opens them anew."""

import contextlib
import fcntl
import glob
import itertools
import mmap
import os
import stat
from dataclasses import dataclass
from typing import NamedTuple

from shmloader._os.linux.procfs import read_text

_MAP_NORESERVE = 0x4000
_lseek = os.lseek  # A worker wraps the name in `os`.


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class ReadOnlyFile(NamedTuple):
    fd: int
    flags: int
    offset: int
    identity: tuple[int, int]
    survives_exec: bool

    def is_open(self) -> bool:
        """False if the descriptor has been closed, or now stands for another file."""
        with contextlib.suppress(OSError):
            return _identity(os.fstat(self.fd)) == self.identity
        return False

    def reopen(self) -> None:
        """Give this process an offset of its own under the same descriptor, if the host allows.

        A locked file stays as it is, because the lock would be lost.
        """
        with contextlib.suppress(OSError):
            if self.is_open() and "\nlock:" not in read_text(f"/proc/self/fdinfo/{self.fd}"):
                own = os.open(f"/proc/self/fd/{self.fd}", self.flags & ~os.O_NOFOLLOW)
                try:
                    _lseek(own, self.offset, os.SEEK_SET)
                    os.dup2(own, self.fd, self.survives_exec)
                finally:
                    os.close(own)


def read_only_files() -> list[ReadOnlyFile]:
    """The regular files that this process has open only for reading."""
    found = []
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                if flags & os.O_ACCMODE != os.O_RDONLY:
                    continue
                if stat.S_ISREG((status := os.fstat(fd)).st_mode):
                    facts = _lseek(fd, 0, os.SEEK_CUR), _identity(status), os.get_inheritable(fd)
                    found.append(ReadOnlyFile(fd, flags, *facts))
    return found


class MappedPath(NamedTuple):
    path: str
    offset: int


def read_only_mappings() -> dict[int, MappedPath]:
    """By address, each shared, read-only mapping of a file that still has its name."""
    rows = (line.split(maxsplit=5) for line in read_text("/proc/self/maps").splitlines())
    return {
        int(row[0].partition("-")[0], 16): MappedPath(row[5], int(row[2], 16))
        for row in rows
        if len(row) == 6 and row[1] == "r--s" and not row[5].endswith(" (deleted)")
    }


@dataclass(frozen=True)
class NamedFile:
    mapped: MappedPath
    identity: tuple[int, int]
    holder: int  # A process that has the file open.

    @staticmethod
    def of(mapped: MappedPath) -> "NamedFile | None":
        """None if another process could not open the file."""
        with contextlib.suppress(OSError), open(mapped.path, "rb", buffering=0) as file:
            return NamedFile(mapped, _identity(os.fstat(file.fileno())), os.getpid())
        return None

    def map_copy(self, size: int) -> mmap.mmap:
        """A mapping that can be written to. Only the pages that are written take memory."""
        path, offset = self.mapped
        # The file may have lost its name by now.
        for each in itertools.chain([path], glob.iglob(f"/proc/{self.holder}/fd/*")):
            with contextlib.suppress(FileNotFoundError):
                if _identity(os.stat(each)) == self.identity:
                    with open(each, "rb", buffering=0) as file:
                        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
                        return mmap.mmap(file.fileno(), size, flags, offset=offset)
        raise FileNotFoundError(f"{path}, which the dataset maps, went as a worker started")
