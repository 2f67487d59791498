"""The memory cgroups that this process is in, under v1, v2 or both."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# v1 writes "no limit" as the largest multiple of the page size.
_UNLIMITED = 1 << 62


def read_text(path: Path) -> str:
    """The file's text, or "" where it is missing or hidden from us."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="surrogateescape")
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """A file of "name value" lines, as memory.stat and /proc/meminfo are."""
    lines = (line.split() for line in read_text(path).splitlines())
    return {w[0].rstrip(":"): int(w[1]) for w in lines if len(w) > 1 and w[1].isdigit()}


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    version: int

    def _number(self, name: str) -> int | None:
        text = read_text(self.folder / name).strip()
        return int(text) if text.isdigit() and int(text) < _UNLIMITED else None

    def limit(self) -> int | None:
        # Past memory.high the kernel throttles us, and cannot reclaim shared pages to relent.
        names = ("memory.max", "memory.high") if self.version == 2 else ("memory.limit_in_bytes",)
        return min((n for n in map(self._number, names) if n is not None), default=None)

    def unreclaimable(self) -> int:
        """Usage, less the file pages that the kernel would drop before it killed anything."""
        usage = self._number("memory.current" if self.version == 2 else "memory.usage_in_bytes")
        stat = read_counters(self.folder / "memory.stat")
        # Not "cache" or "file", which include shared memory.
        prefix = "" if self.version == 2 else "total_"
        reclaimable = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
        return max((usage or 0) - reclaimable, 0)

    def oom_kills(self) -> int | None:
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        return read_counters(self.folder / name).get("oom_kill")


def find_cgroups(root: Path) -> list[Cgroup]:
    """This process's memory cgroups, each followed by those of its ancestors that we can see."""
    member_of: dict[int, PurePosixPath] = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if path and (not controllers or "memory" in controllers.split(",")):
            member_of[1 if controllers else 2] = PurePosixPath(path)

    found: list[Cgroup] = []
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (half.split(" ") for half in line.partition(" - "))
        if filesystem[0] == "cgroup2":
            version = 2
        elif filesystem[0] == "cgroup" and "memory" in filesystem[-1].split(","):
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
        found += [Cgroup(top / folder, version) for folder in (below, *below.parents)]
    return found


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
