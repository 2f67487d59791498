"""What the host has for this rank, and how many workers that is worth before any measurement."""

import os
from dataclasses import dataclass

from shmloader._os import IS_LINUX, cores, memory
from shmloader._start.ranks import local_ranks

_MOST_AT_FIRST = 16
_LEAST_WORKER_BYTES = 256 << 20


@dataclass(frozen=True)
class Host:
    """This rank's share."""

    cores: float
    free_bytes: int | None
    binding_variable: str = ""
    reports_waits: bool = True  # If not, a wait for a core looks like I/O.

    @staticmethod
    def now() -> "Host":
        ranks, room = local_ranks(), memory.host_memory().headroom()
        free = room.size // ranks if room else None
        return Host(cores.usable(ranks), free, cores.binding_variable(), cores.reports_waits())


def workers_that_fit(host: Host) -> int:
    """A guess from the trainer's size, for when no worker has been measured."""
    # A worker may come to copy much of the trainer's memory. Off Linux it starts with a full copy.
    each = max(memory.private_bytes(os.getpid()) // (4 if IS_LINUX else 1), _LEAST_WORKER_BYTES)
    free = memory.physical_bytes() if host.free_bytes is None else host.free_bytes
    return max(free // 2 // each, 1)


def first_count(host: Host) -> int:
    return max(min(round(host.cores), workers_that_fit(host), _MOST_AT_FIRST), 1)
