"""The cgroups that this process is in, under v1, v2 or both."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from shmloader._os.linux.procfs import read_counters, read_text
from shmloader._os.portable.memory import Term

# v1 writes "no limit" as the largest multiple of the page size.
_UNLIMITED = 1 << 62
_USAGE = {1: "memory.usage_in_bytes", 2: "memory.current"}
# The counters of memory that the kernel can take back. "cache" and "file" are left out, as they
# include shared memory. v1 has no counter for reclaimable slab.
_RECLAIMABLE = {
    1: ("total_active_file", "total_inactive_file"),
    2: ("active_file", "inactive_file", "slab_reclaimable"),
}


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    version: int
    # Whether this is the highest v1 cgroup that we can see, and there are more above it.
    hides_ancestors: bool = False

    def _number(self, name: str) -> int | None:
        text = read_text(self.folder / name).strip()
        return int(text) if text.isdigit() and int(text) < _UNLIMITED else None

    def limit(self) -> int | None:
        # memory.high counts too. Past it the kernel throttles us, and it cannot reclaim our pages.
        names = ("memory.max", "memory.high") if self.version == 2 else ("memory.limit_in_bytes",)
        limits = [self._number(name) for name in names]
        if self.hides_ancestors:
            # v1 tells the tightest limit of all ancestors, but not their usage. This cgroup's
            # usage is the largest part of theirs that we can see, so the limit goes with it.
            stat = read_counters(self.folder / "memory.stat")
            limits.append(stat.get("hierarchical_memory_limit"))
        return min((n for n in limits if n is not None and n < _UNLIMITED), default=None)

    def unreclaimable(self) -> int:
        """Usage, less the caches that the kernel would drop before it killed anything."""
        usage = self._number(_USAGE[self.version])
        stat = read_counters(self.folder / "memory.stat")
        reclaimable = sum(stat.get(name, 0) for name in _RECLAIMABLE[self.version])
        return max((usage or 0) - reclaimable, 0)

    def usage_terms(self) -> list[Term]:
        """They take `unreclaimable` off a gauge."""
        return [
            Term(bytes(self.folder / _USAGE[self.version]), (), -1),
            Term(bytes(self.folder / "memory.stat"), _RECLAIMABLE[self.version], 1),
        ]

    def cpu_quota(self) -> float | None:
        """In cores."""
        names = ["cpu.max"] if self.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = " ".join(read_text(self.folder / name) for name in names).split()
        is_set = len(words) == 2 and all(word.isdigit() and int(word) for word in words)
        return int(words[0]) / int(words[1]) if is_set else None

    def oom_kills(self) -> int | None:
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        return read_counters(self.folder / name).get("oom_kill")


def find_cgroups(root: Path, controller: str = "memory") -> list[Cgroup]:
    """This process's cgroups, each followed by those of its ancestors that we can see."""
    member_of: dict[int, PurePosixPath] = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if path and (not controllers or controller in controllers.split(",")):
            member_of[1 if controllers else 2] = PurePosixPath(path)

    found: list[Cgroup] = []
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (half.split(" ") for half in line.partition(" - "))
        if filesystem[0] == "cgroup2":
            version = 2
        elif filesystem[0] == "cgroup" and controller in filesystem[-1].split(","):
            version = 1
        else:
            continue
        if version not in member_of:
            continue
        subtree, point = (_unescape(field) for field in mount[3:5])
        # A container often has its own cgroup mounted as the top, under whatever name.
        own = member_of[version]
        inside = own.is_relative_to(subtree) and ".." not in own.parts
        below = own.relative_to(subtree) if inside else PurePosixPath()
        top = root / point.lstrip("/")
        found += [Cgroup(top / folder, version) for folder in (below, *below.parents)[:-1]]
        # Only v1's true root has this file. It has no limit, and its memory.stat is slow to read.
        hides_ancestors = version == 1 and not os.path.exists(top / "release_agent")
        found.append(Cgroup(top, version, hides_ancestors))
    return found


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
