"""How much memory this process uses, and how much more it may commit.

Past a cgroup's limit, allocating shared pages does not fail: it calls the OOM killer. So workers
look before they load ahead, and the trainer looks before it allocates `ring_bytes`.
"""

import ctypes
import functools
import mmap
import resource
from pathlib import Path

from shmloader._os.linux.cgroups import find_cgroups
from shmloader._os.linux.procfs import read_counters, read_text
from shmloader._os.portable import memory as portable
from shmloader._os.portable.memory import Gauge, Term, less_margin
from shmloader._os.portable.memory import Headroom as Headroom
from shmloader._os.portable.memory import physical_bytes as physical_bytes
from shmloader._os.posix.limits import soft_limits
from shmloader._sizes import format_size

MEASURES_GROWTH = True
_MOST_MARGIN = 1 << 30


class HostMemory(portable.HostMemory):
    """Reads /proc and the cgroup files under `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cgroups = find_cgroups(root)

    def limit(self) -> int | None:
        """The tightest limit of any cgroup that we are in."""
        return min((n for c in self._cgroups if (n := c.limit()) is not None), default=None)

    def headroom(self, most_margin: int = _MOST_MARGIN) -> Headroom | None:
        """The least room under any limit, or None if nothing can be read."""
        rooms = []
        host = read_counters(self._root / "proc/meminfo")
        if (available := host.get("MemAvailable", host.get("MemFree"))) is not None:
            room = less_margin(available * 1024, host.get("MemTotal", 0) * 1024, most_margin)
            rooms.append(Headroom(room, "the host's available memory"))
        for cgroup in self._cgroups:
            if (limit := cgroup.limit()) is not None:
                room = less_margin(limit - cgroup.unreclaimable(), limit, most_margin)
                bound = f"the container's memory limit of {format_size(limit)}"
                rooms.append(Headroom(room, bound))
        return min(rooms, key=lambda room: room.size, default=None)

    def gauges(self) -> list[Gauge]:
        gauges, host = [], read_counters(path := self._root / "proc/meminfo")
        if "MemAvailable" in host:
            total = host.get("MemTotal", 0) * 1024
            margin = total - less_margin(total, total, _MOST_MARGIN)
            gauges.append(Gauge(-margin, [Term(bytes(path), ("MemAvailable:",), 1024)]))
        for cgroup in self._cgroups:
            if (limit := cgroup.limit()) is not None:
                gauges.append(Gauge(less_margin(limit, limit, _MOST_MARGIN), cgroup.usage_terms()))
        return gauges

    def oom_kills(self) -> int | None:
        return next((n for c in self._cgroups if (n := c.oom_kills()) is not None), None)


@functools.cache
def host_memory() -> HostMemory:
    return HostMemory()


def private_bytes(pid: int) -> int:
    """The resident memory of a process that no file backs, or 0 where /proc does not say."""
    return read_counters(f"/proc/{pid}/status").get("RssAnon", 0) * 1024


def unshared_bytes() -> int:
    """This process's memory that no file backs and no other process shares, or somewhat less.

    Unlike `private_bytes`, it rises when a forked process copies a page.
    """
    usage = read_counters("/proc/self/smaps_rollup")

    def total(*names: str) -> int:
        return sum(usage.get(name, 0) for name in names)

    # Private_Dirty includes shared memory and the unsaved pages of files, while only one process
    # maps them. The kernel does not count those apart, so take off the lower of two upper bounds.
    backed = total("Rss") - total("Anonymous", "Shared_Clean", "Private_Clean")
    if "Pss_File" in usage:
        backed = min(backed, total("Pss_File", "Pss_Shmem"))
    return max(total("Private_Dirty") - max(backed, 0), 0) * 1024


def touched_bytes() -> int:
    """A count that is cheap to read, and that rises at least as much as this process grows."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt * mmap.PAGESIZE + usage.ru_maxrss * 1024  # A fault may be a huge page's.


def address_space() -> Headroom | None:
    """The room under `ulimit -v`, if there is such a limit."""
    if (limit := soft_limits()["address_space_bytes"]) is None:
        return None
    used = int((read_text("/proc/self/statm") or "0").split()[0]) * mmap.PAGESIZE
    return Headroom(max(limit - used, 0), "the address space limit (ulimit -v)")


def trim_heap() -> None:
    """Give back the memory that malloc holds and the program has freed. Only glibc can."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
