"""How much memory this process uses, and how much more the host has."""

import ctypes
import os
import sys
from ctypes import wintypes

from shmloader._os.portable import memory as portable
from shmloader._os.portable.memory import Headroom as Headroom
from shmloader._os.portable.memory import address_space as address_space
from shmloader._os.portable.memory import trim_heap as trim_heap

assert sys.platform == "win32"

MEASURES_GROWTH = True
_kernel32 = ctypes.WinDLL("kernel32")
_kernel32.OpenProcess.restype = wintypes.HANDLE
_QUERY_LIMITED_INFORMATION = 0x1000
_FAULT_BYTES = 4096


class _HostStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (
        ("size", wintypes.DWORD),
        ("load", wintypes.DWORD),
        ("physical", ctypes.c_uint64),
        ("available", ctypes.c_uint64),
        ("others", ctypes.c_uint64 * 5),
    )


class _ProcessCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS_EX."""

    _fields_ = (
        ("size", wintypes.DWORD),
        ("faults", wintypes.DWORD),
        ("peak_resident", ctypes.c_size_t),
        ("resident", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 6),
        ("private", ctypes.c_size_t),
    )


def _status() -> _HostStatus:
    status = _HostStatus(ctypes.sizeof(_HostStatus))
    _kernel32.GlobalMemoryStatusEx(ctypes.byref(status))
    return status


def _counters(pid: int) -> _ProcessCounters:
    """All zeros if the process cannot be asked."""
    counters = _ProcessCounters(ctypes.sizeof(_ProcessCounters))
    if process := wintypes.HANDLE(_kernel32.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)):
        try:
            _kernel32.K32GetProcessMemoryInfo(process, ctypes.byref(counters), counters.size)
        finally:
            _kernel32.CloseHandle(process)
    return counters


class HostMemory(portable.HostMemory):
    """Past the commit limit or a job's limit, a commit just fails. So neither needs a look."""

    def headroom(self, most_margin: int = 1 << 30) -> Headroom | None:
        status = _status()
        room = portable.less_margin(status.available, status.physical, most_margin)
        return Headroom(room, "the host's available memory")


def host_memory() -> HostMemory:
    return HostMemory()


def physical_bytes() -> int:
    return int(_status().physical)


def private_bytes(pid: int) -> int:
    counters = _counters(pid)
    return int(min(counters.private, counters.resident))  # The first counts untouched pages too.


def unshared_bytes() -> int:
    return int(_counters(os.getpid()).private)


def touched_bytes() -> int:
    return int(_counters(os.getpid()).faults) * _FAULT_BYTES
