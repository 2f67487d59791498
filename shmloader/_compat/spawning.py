"""multiprocessing's spawn, taken apart so that a process which is already running can play the
new interpreter. This module does not import torch."""

import atexit
import contextlib
import io
import multiprocessing.connection
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import (
    context,
    forkserver,
    popen_spawn_posix,
    reduction,
    resource_tracker,
    spawn,
    util,
)
from multiprocessing.process import BaseProcess
from typing import Any

from shmloader._compat.mp import STANDARD_METHODS

# What multiprocessing reports as the exit code of a process whose parent is gone.
EXIT_CODE_LOST = 255


@dataclass(frozen=True)
class Launch:
    """What a process needs to become a spawned one. The numbers are the trainer's descriptors."""

    preparation: bytes  # Says which script to import, among other things.
    command: list[Any]  # Starts a new interpreter in the ordinary way.
    descriptors: list[int]  # The process must have each of these, under the same number.
    pipe: int  # Carries the preparation again, and then the Process.
    tracker: int
    exit_pipe: int  # The process's parent calls `report_exit` with this.


# Returns the pid of the process that it has started, or None to leave that to spawn.
Starter = Callable[[Launch], "int | None"]


def python_command() -> list[Any]:
    """The interpreter and the flags that spawn uses."""
    return [spawn.get_executable(), *util._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def execute(command: Sequence[Any], descriptors: Sequence[int]) -> int:
    """Start a program that inherits only `descriptors` and the standard streams."""
    return util.spawnv_passfds(command[0], command, descriptors)


def report_exit(exit_pipe: int, wait_status: int) -> None:
    code = os.waitstatus_to_exitcode(wait_status)
    with contextlib.suppress(BrokenPipeError):
        os.write(exit_pipe, code.to_bytes(2, "little", signed=True))


class DelegatingPopen(popen_spawn_posix.Popen):
    """Enters `starter` before it pickles the process, and offers it the start afterwards."""

    def __init__(
        self, process: BaseProcess, starter: contextlib.AbstractContextManager[Starter]
    ) -> None:
        self.exit_code_is_lost = False
        self._starter = starter
        self._is_our_child = False
        try:
            super().__init__(process)
        except BaseException:
            # A process that has been started then finds its pipe empty, and exits.
            if getattr(self, "finalizer", None):
                self.close()
            raise

    def _launch(self, process: BaseProcess) -> None:
        tracker = resource_tracker.getfd()
        assert tracker is not None
        preparation = spawn.get_preparation_data(process.name)
        if preparation["start_method"] not in STANDARD_METHODS:
            preparation["start_method"] = "spawn"  # The new process would not know the name.
        with self._starter as start, contextlib.ExitStack() as childs_ends:
            pickles = self._pickle(preparation), self._pickle(process)
            ours: list[int] = []
            self.finalizer = util.Finalize(self, _close_all, (ours,))
            self.sentinel, exit_pipe = os.pipe()
            ours.append(self.sentinel)
            childs_ends.callback(os.close, exit_pipe)
            pipe, writer = os.pipe()
            ours.append(writer)  # It stays open: by it, the child can tell that we are alive.
            childs_ends.callback(os.close, pipe)

            command = spawn.get_command_line(tracker_fd=tracker, pipe_handle=pipe)
            descriptors = sorted({*self._fds, tracker, pipe})  # type: ignore[attr-defined]
            pid = start(Launch(pickles[0], command, descriptors, pipe, tracker, exit_pipe))
            self._is_our_child = pid is None
            self.pid = pid or execute(command, [*descriptors, exit_pipe])
        with open(writer, "wb", closefd=False) as file:
            file.writelines(pickles)

    def _pickle(self, value: object) -> bytes:
        file = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(value, file)
        finally:
            context.set_spawning_popen(None)
        return file.getvalue()

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self._is_our_child:
            return super().poll(flag)
        timeout = 0 if flag == os.WNOHANG else None
        if self.returncode is None and multiprocessing.connection.wait([self.sentinel], timeout):
            if report := os.read(self.sentinel, 2):
                self.returncode = int.from_bytes(report, "little", signed=True)
            elif self.returncode is None:  # Another thread may have read the report.
                self.exit_code_is_lost, self.returncode = True, EXIT_CODE_LOST
        return self.returncode


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def exit_code_is_lost(process: BaseProcess) -> bool:
    return bool(getattr(vars(process).get("_popen"), "exit_code_is_lost", False))


# The rest is what a spawned interpreter does. The process must have the launch's descriptors.


def import_script(launch: Launch) -> None:
    vars(resource_tracker._resource_tracker)["_fd"] = launch.tracker
    vars(multiprocessing.current_process())["_inheriting"] = True
    spawn.prepare(pickle.loads(launch.preparation))


def says_the_main_guard_is_missing(error: Exception) -> bool:
    return type(error) is RuntimeError and "bootstrapping phase" in str(error)


def run_process(launch: Launch) -> tuple[int, bool]:
    """Returns the exit code, and whether this start method would now shut the interpreter down."""
    parent_sentinel = os.dup(launch.pipe)
    with open(launch.pipe, "rb") as pipe:
        if not pipe.read(len(launch.preparation)):
            return 1, False  # The trainer was interrupted as it started us.
        process = pickle.load(pipe)
    del vars(multiprocessing.current_process())["_inheriting"]
    code, is_spawned = process._bootstrap(parent_sentinel), process._start_method == "spawn"
    # Only in newer Pythons does a forkserver's child run its exit hooks.
    if is_spawned or hasattr(forkserver, "atexit"):
        atexit._run_exitfuncs()
    return code, is_spawned
