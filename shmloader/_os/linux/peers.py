"""How a process opens a segment of another, which did not start it. It needs no name or socket."""

import os
import platform
from typing import NamedTuple

from shmloader._os.linux.procfs import read_text


def host_id() -> str:
    """The same in all of one host's containers."""
    return read_text("/proc/sys/kernel/random/boot_id").strip() or platform.node()


class Address(NamedTuple):
    path: str
    identity: tuple[int, int]


def address_of(handle: int) -> Address:
    """It holds for as long as this process keeps the descriptor open."""
    status = os.fstat(handle)
    return Address(f"/proc/{os.getpid()}/fd/{handle}", (status.st_dev, status.st_ino))


def open_address(address: Address) -> int:
    """Returns a new descriptor. Raises OSError if this process cannot reach the segment."""
    # In another container the pid is another process's, whose file we must not even open.
    status = os.stat(address.path)
    if (status.st_dev, status.st_ino) != address.identity:
        raise OSError(f"{address.path} belongs to another process")
    return os.open(address.path, os.O_RDWR)
