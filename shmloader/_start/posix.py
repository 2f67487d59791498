"""A kind of process for each start method, on Linux and macOS."""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.process import BaseProcess
from typing import Any

from shmloader import _core
from shmloader._compat import mp, spawning
from shmloader._os import IS_LINUX
from shmloader._start.process import RingProcess

if IS_LINUX:
    from shmloader._start.template import TemplateStart


class _ForkProcess(RingProcess, context.ForkProcess):
    is_forked = True

    def start(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            super().start()
            return
        # Flush now, while Ctrl-C still works: start() flushes too, and a flush can block.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, ValueError):
                stream.flush()
        # A fork takes milliseconds, and Ctrl-C during one would lose the pid and three pipe ends.
        _core.call_uninterrupted(super().start)


class _SpawnProcess(RingProcess, context.SpawnProcess):
    @staticmethod
    def _Popen(process: BaseProcess) -> Any:
        return spawning.DelegatingPopen(process, contextlib.nullcontext(lambda launch: None))


class _ForkServerProcess(RingProcess, context.ForkServerProcess):
    def _exit_code_is_lost(self) -> bool:
        return self.exitcode == spawning.EXIT_CODE_LOST and not _server_running()


class _TemplateProcess(RingProcess, context.SpawnProcess):
    """Stands in for a spawned process, or for a forkserver's."""

    @staticmethod
    def _Popen(process: BaseProcess) -> Any:
        return spawning.DelegatingPopen(process, TemplateStart())

    def _exit_code_is_lost(self) -> bool:
        return self.exitcode is not None and spawning.exit_code_is_lost(self)


_CLASSES: dict[str, type[RingProcess]] = {
    "fork": _ForkProcess,
    "spawn": _SpawnProcess,
    "forkserver": _ForkServerProcess,
}


def gains_from_template(start_method: str) -> bool:
    """Whether each worker would otherwise import torch for itself."""
    # On macOS, a process that has imported torch is not safe to fork.
    if not IS_LINUX or start_method == "fork" or getattr(sys, "frozen", False):
        return False
    return start_method == "spawn" or not mp.forkserver_preloads()


def create_process(
    start_method: str, from_template: bool, main: Callable[..., None], *args: object
) -> RingProcess:
    if from_template:
        process = _TemplateProcess(target=main, args=args)
        vars(process)["_start_method"] = start_method  # The worker's own default.
        return process
    args += (_ForkserverLeftovers(),) * (start_method == "forkserver")
    return _CLASSES[start_method](target=main, args=args)


def _server_running() -> bool:
    pid = mp.forkserver_pid()
    return pid is not None and _core.process_running(pid)


class _ForkserverLeftovers:
    """Unpickles as the server's socket and its folder, which stay if the trainer is killed."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Start the server after the dataset is pickled, as stock does, so that their peaks of
        # memory do not meet. Signals are not blocked yet: the server would keep that mask for good.
        address = mp.start_forkserver(also_preload="shmloader._start.preload")
        paths = [address] if address and os.path.isabs(address) else []
        # A child process shares its parent's folder.
        if paths and not multiprocessing.parent_process():
            paths.append(os.path.dirname(paths[0]))
        return tuple, (paths,)
