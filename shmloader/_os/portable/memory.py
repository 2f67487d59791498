"""The memory of a system that does not say how much is free or used."""

import os
import sys
from dataclasses import dataclass
from typing import NamedTuple

from shmloader._sizes import format_size

_MiB = 1 << 20
# Whether `unshared_bytes` can tell that a process is growing.
MEASURES_GROWTH = False


@dataclass(frozen=True)
class Headroom:
    size: int
    bound: str  # The limit that sets the size, worded to fit "... leaves 1 GiB".

    def __str__(self) -> str:
        return f"{self.bound} leaves {format_size(self.size)}"


class Term(NamedTuple):
    """`factor` times the sum of some counters in a file, or times the number that it holds."""

    path: bytes
    counters: tuple[str, ...]
    factor: int


class Gauge(NamedTuple):
    """The room under one limit is `base` plus the terms. A thread can read that without Python."""

    base: int
    terms: list[Term]


def less_margin(free: int, total: int, most: int) -> int:
    """Leave a margin, as the rest of the job may allocate between our check and our allocation."""
    return max(free - min(max(total // 20, 32 * _MiB), most), 0)


class HostMemory:
    def limit(self) -> int | None:
        """The container's."""
        return None

    def headroom(self, most_margin: int = 1024 * _MiB) -> Headroom | None:
        """The least room under any limit, or None if that is not known."""
        return None

    def gauges(self) -> list[Gauge]:
        """One for each present limit that kills a process. The least reading is the headroom."""
        return []

    def refusal(self, size: int, *, workers: int = 1, ranks: int = 1) -> str:
        """Why `size` bytes for each worker of each rank do not fit, or "" if they do."""
        room = self.headroom()
        if room is None or size * workers * ranks <= room.size:
            return ""
        sharers = [f"{workers} workers"] * (workers > 1) + [f"{ranks} ranks"] * (ranks > 1)
        return f"{room} for {' on each of '.join(sharers)}" if sharers else str(room)

    def oom_kills(self) -> int | None:
        return None


def host_memory() -> HostMemory:
    return HostMemory()


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def private_bytes(pid: int) -> int:
    """All that is known is the most that this process has had resident."""
    if sys.platform == "win32" or pid != os.getpid():
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def unshared_bytes() -> int:
    return 0


def touched_bytes() -> int:
    return 0


def trim_heap() -> None:
    pass


def address_space() -> Headroom | None:
    return None
