"""Facts about other processes."""

import os
import platform

from shmloader._os.linux.procfs import read_text
from shmloader._os.portable.processes import after_fork_in_child as after_fork_in_child
from shmloader._os.portable.processes import before_fork as before_fork

# Fields of /proc/PID/stat, as proc(5) numbers them.
_STATE, _PARENT, _USER_TIME, _SYSTEM_TIME, _START_TIME = 3, 4, 14, 15, 22
_FUTEX_CALL = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUTEX_PRIVATE = 128


def is_reaped(child: int) -> bool:
    """Whether a child's exit status has been collected already, by us or by anything else."""
    try:
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False


def is_stopped(pid: int) -> bool:
    return _stat_field(pid, _STATE) in ("T", "t")


def cpu_seconds(pid: int) -> float:
    ticks = sum(int(_stat_field(pid, field) or 0) for field in (_USER_TIME, _SYSTEM_TIME))
    return ticks / os.sysconf("SC_CLK_TCK")


def sleeps_on_its_own_locks(pid: int) -> bool:
    """Whether each thread but ours waits on a lock that only a thread of that process can free.

    False if any such wait has a timeout, as a back-off or a rate limit does.
    """
    folders = [f"/proc/{pid}/task/{thread}" for thread in _numbered(f"/proc/{pid}/task")]
    theirs = [it for it in folders if not read_text(f"{it}/comm").startswith("shmloader_")]
    calls = [read_text(f"{folder}/syscall").split() for folder in theirs]
    return bool(calls) and all(
        call[:1] == [_FUTEX_CALL] and int(call[2], 16) & _FUTEX_PRIVATE and call[4] == "0x0"
        for call in calls
    )


def children(parent: int) -> set[int]:
    tasks = f"/proc/{parent}/task"
    if os.path.exists(f"{tasks}/{parent}/children"):
        listed = " ".join(read_text(f"{tasks}/{thread}/children") for thread in _numbered(tasks))
        return set(map(int, listed.split()))
    # gVisor and some kernels lack that list. Asking every process is slow on a busy host.
    return {pid for pid in _numbered("/proc") if _stat_field(pid, _PARENT) == str(parent)}


def command_line(pid: int) -> str:
    return read_text(f"/proc/{pid}/cmdline")


def initial_environment(pid: int) -> list[str]:
    """The "NAME=value" entries that the process started with. Later changes do not show."""
    return read_text(f"/proc/{pid}/environ").split("\0")


def start_order(pid: int) -> tuple[int, int]:
    """A sort key. The start time is in clock ticks, so the pid breaks ties."""
    return int(_stat_field(pid, _START_TIME) or 0), pid


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]
    except OSError:
        return []


def _stat_field(pid: int, number: int) -> str:
    # Field 2 is the name in brackets, which may hold spaces and brackets.
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return fields[number - 3] if len(fields) > number - 3 else ""
