"""What `shmloader run` does in a Python process, once that has imported torch."""

import contextlib
import functools
import json
import os
import stat
import sys
from typing import Any

from shmloader._api import fallback
from shmloader._api.install import install
from shmloader._cli.run import SETTINGS

if fallback.IS_IMPORTED:
    from shmloader._cli.reports import Reports
    from shmloader._stats.counters import observers

_ANNOUNCED = "_SHMLOADER_ANNOUNCED"


def activate() -> None:
    settings = json.loads(os.environ.get(SETTINGS, "{}"))
    install(**settings.get("options", {}))
    if fallback.obstacle():
        return
    observers.append(functools.partial(_announce, settings.get("token", ("", 0))))
    if settings.get("stats") or settings.get("trace"):
        observers.append(Reports(settings["stats"], settings["trace"]).observe)


def _announce(token: tuple[str, int], loader: Any, counters: object) -> None:
    if loader.num_workers and _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        if _take_token(*token):
            sys.stderr.write("shmloader: the ring transport is in use\n")


def _take_token(path: str, inode: int) -> bool:
    with contextlib.suppress(OSError):
        # The command may have ended, or given that descriptor's number to something else.
        status = os.stat(path)
        if stat.S_ISFIFO(status.st_mode) and status.st_ino == inode:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
                return bool(pipe.read(1))
    return os.environ.get("LOCAL_RANK", "0") == "0"
