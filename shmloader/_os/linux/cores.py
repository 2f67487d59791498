"""How many cores a process may really use."""

import contextlib
import functools
import math
import os
from pathlib import Path

from shmloader._os.linux.cgroups import Cgroup, find_cgroups
from shmloader._os.linux.procfs import read_text

# With any of these, OpenMP binds the thread that loads it to one core. A child inherits that.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def affinity(pid: int) -> set[int]:
    with contextlib.suppress(OSError):
        return os.sched_getaffinity(pid)
    return set()


@functools.cache
def _cgroups(root: Path) -> list[Cgroup]:
    return find_cgroups(root, "cpu")


def binding_variable() -> str:
    """The variable by which OpenMP binds threads, or ""."""
    settings = {name: os.environ.get(name, "").lower() for name in _BINDING_VARIABLES}
    if settings["OMP_PROC_BIND"] == "false":
        return ""
    return next((name for name, it in settings.items() if it not in ("", "none", "disabled")), "")


def reports_waits() -> bool:
    """Whether a thread can learn how long it has waited for a core. In gVisor it cannot."""
    return os.path.exists("/proc/thread-self/schedstat")


def thread_times(pid: int) -> dict[int, tuple[float, float]]:
    """For each thread but ours, the seconds that it has run, and that it has waited for a core."""
    times = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(tasks := f"/proc/{pid}/task"):
            if not read_text(f"{tasks}/{thread}/comm").startswith("shmloader_") and (
                fields := read_text(f"{tasks}/{thread}/schedstat").split()
            ):
                times[int(thread)] = int(fields[0]) / 1e9, int(fields[1]) / 1e9
    return times


def usable(ranks: int, root: Path = Path("/")) -> float:
    """This rank's share of the cores, as it would be with no binding by OpenMP."""
    own, launchers = affinity(0), affinity(os.getppid())
    if binding_variable():
        own = own | launchers
    quotas = [cgroup.cpu_quota() or math.inf for cgroup in _cgroups(root)]
    # A launcher may have given each rank cores of its own, or all its cores to each.
    return min(len(own), min([len(own | launchers), *quotas]) / ranks)
