"""What `shmloader run` does in a Python process, once that has imported torch."""

from __future__ import annotations

import json
import os
import sys
import textwrap
from multiprocessing.util import Finalize
from typing import Any

from shmloader._cli.run import SETTINGS
from shmloader._install import install
from shmloader._stats import summarize
from shmloader._transport.tally import Tally, observers

_ANNOUNCED = "_SHMLOADER_ANNOUNCED"


def activate() -> None:
    settings = json.loads(os.environ.get(SETTINGS, "{}"))
    install(ring_bytes=settings.get("ring_bytes"))
    observers.append(_announce)
    if settings.get("stats"):
        observers.append(_report_at_exit)


def _announce(loader: Any, tally: Tally) -> None:
    if _ANNOUNCED not in os.environ and os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ[_ANNOUNCED] = "1"
        sys.stderr.write("shmloader: the ring transport is in use\n")


def _report_at_exit(loader: Any, tally: Tally) -> None:
    dataset = type(getattr(loader, "dataset", None)).__name__
    title = f"{type(loader).__name__} of {dataset}, {loader.num_workers} workers"
    if rank := os.environ.get("RANK") or os.environ.get("LOCAL_RANK"):
        title = f"rank {rank}, {title}"
    # Not atexit, which a multiprocessing child skips and a forked one repeats.
    Finalize(None, _report, (title, tally), exitpriority=-1)


def _report(title: str, tally: Tally) -> None:
    sys.stderr.write(f"shmloader: {title}\n{textwrap.indent(str(summarize(tally)), '  ')}\n")
