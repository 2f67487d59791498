"""Runs a measurement in a process of its own, since the state of the heap carries over."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

T = TypeVar("T")

_GRACE_SECONDS = 5


class Unfinished(Exception):
    """The process hung or died."""


def run_fresh(function: Callable[[], T], timeout: float, *, fork: bool = False) -> T:
    """`fork` saves importing torch again, but the child then shares pages with this process."""
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(function, theirs))
    process.start()
    theirs.close()
    try:
        if not ours.poll(timeout):
            raise Unfinished(f"no result after {timeout:.0f} s")
        result: T = ours.recv()
        process.join(_GRACE_SECONDS)
        return result
    except EOFError:
        process.join(_GRACE_SECONDS)
        raise Unfinished(f"the process ended with status {process.exitcode}") from None
    finally:
        _stop(process)


def _run(function: Callable[[], Any], pipe: Connection) -> None:
    os.setpgid(0, 0)
    # A worker that kept the pipe open would hide this process's death.
    os.register_at_fork(after_in_child=pipe.close)
    # For every contender alike, whatever this Python's default.
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with contextlib.suppress(KeyboardInterrupt):
        pipe.send(function())


def _stop(process: BaseProcess) -> None:
    assert process.pid is not None
    if process.is_alive():
        # Gently first: some contenders have files in /dev/shm to remove.
        os.kill(process.pid, signal.SIGINT)
        process.join(_GRACE_SECONDS)
    if process.exitcode != 0:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
