"""Without /proc, a process can get a segment only from the process that starts it."""

import platform
from typing import TypeAlias

Address: TypeAlias = None


def host_id() -> str:
    return platform.node()


def address_of(handle: int) -> Address:
    return None


def open_address(address: Address) -> int:
    raise OSError("only Linux lets a process open another's memory")
