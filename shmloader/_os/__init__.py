"""All that the package asks of the operating system. Import these modules from here.

Each folder has modules of the same names and functions. `portable` serves any system, by knowing
little. `posix` is for all but Windows. They can all be imported without the compiled module.
"""

import sys
from typing import TYPE_CHECKING

from shmloader._native import BACK_END

if TYPE_CHECKING or sys.platform != "win32":
    from shmloader._os.posix import commands, limits, signals
else:
    from shmloader._os.windows import commands, limits, signals

IS_LINUX = BACK_END == "linux"
if TYPE_CHECKING or IS_LINUX:
    # Only the template process uses `inheritance`, and only Linux has one.
    from shmloader._os.linux import cores, files, inheritance, memory, peers, processes
else:
    from shmloader._os.portable import cores, files, peers, processes

    if sys.platform == "win32":
        from shmloader._os.windows import memory
    else:
        from shmloader._os.portable import memory

__all__ = [
    "IS_LINUX",
    "commands",
    "cores",
    "files",
    "inheritance",
    "limits",
    "memory",
    "peers",
    "processes",
    "signals",
]
