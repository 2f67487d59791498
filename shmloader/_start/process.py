"""A worker's Process, as the trainer sees it."""

import contextlib
import math
import multiprocessing
import os
import signal
import time
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

from shmloader import _core
from shmloader._compat import mp
from shmloader._errors import announce
from shmloader._os import processes, signals
from shmloader._start.worker_handle import WorkerHandle

# How long torch waits for each worker to end. We wait as long again after SIGTERM.
GRACE_SECONDS = 5.0


class _BlockSignals:
    """Pickling this object blocks the job's signals.

    That happens after the dataset is pickled, which may take long, and before the worker starts.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        signals.block(signals.JOB_SIGNALS)
        return bool, ()


class RingProcess(BaseProcess):
    handle: WorkerHandle
    _owner: _core.Owner | None = None
    _ended = False
    is_forked = False  # From the trainer.
    # The target and its arguments, for as long as the worker may have to be started over.
    _call: dict[str, Any] | None = None

    def adopt(self, handle: WorkerHandle) -> None:
        """Call this before `start`."""
        self.name = self.name.replace(type(self).__name__, "RingProcess")
        self.handle, self._owner = handle, _core.Owner()

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: v for name, v in vars(self).items() if name not in ("handle", "_owner", "_call")
        }
        return state | {"_last_to_be_pickled": _BlockSignals()}

    def start(self) -> None:
        # The worker inherits our signal mask, and unblocks the signals once it has its handlers.
        mask = signals.block(())
        try:
            if self.is_forked:
                signals.block(signals.JOB_SIGNALS)
            with mp.children_allowed():  # A worker ends with its trainer, even a daemon.
                super().start()
            if self._call is None:
                self.handle.note_start()
            # At exit, this runs just before multiprocessing sends SIGTERM and joins.
            mp.Finalize(self, _prepare_for_sigterm, (self.handle,), exitpriority=0)
        finally:
            signals.set_mask(mask)

    def allow_starting_over(self) -> None:
        """Call this before `start`. Until `confirm_start`, the worker's exit is no death."""
        self._call = mp.call_of(self)

    def start_over(self) -> None:
        """Start a worker that has exited again, on the same segment."""
        assert self._call
        mp.make_unstarted(self, self._call)
        self._ended, self.handle.answer = False, None
        self.start()

    def confirm_start(self) -> None:
        self._call = None
        self.handle.note_start()

    def _is_ours(self) -> bool:
        return self._owner is not None and not self._owner.inherited() and self.pid is not None

    def is_alive(self) -> bool:
        if self is multiprocessing.current_process():
            return True
        if self._ended or not self._is_ours():
            return False
        assert self.pid is not None
        # The exit code alone misleads if SIGCHLD is ignored, or the forkserver was killed.
        self._ended = self.exit_status(0) is not None or not _core.process_running(self.pid)
        return not self._ended

    def has_died(self) -> bool:
        """Whether it has ended without being told to, or has been killed for a sample's time."""
        handle = self.handle
        if handle.may_exit or self._call:
            return False
        return not self.is_alive() or handle.endpoint.status().timed_out

    def exit_status(self, patience: float = 0.3) -> int | None:
        """The exit code, which takes a moment to arrive. None if it does not, or is unknown."""
        deadline = time.monotonic() + patience
        while super().is_alive() and time.monotonic() < deadline:
            time.sleep(0.0005)
        return None if self._exit_code_is_lost() else self.exitcode

    def _exit_code_is_lost(self) -> bool:
        """Only a process's parent can learn its exit code, and that parent may have been killed."""
        return False

    def join(self, timeout: float | None = None) -> None:
        """With no timeout, a worker that outlasts `terminate` is killed."""
        if not self._is_ours():
            return
        if timeout is not None or not self.handle.is_terminated:
            self._wait_until(math.inf if timeout is None else time.monotonic() + timeout)
        elif not self._wait_until(time.monotonic() + GRACE_SECONDS):
            self.kill()
            self._wait_until(time.monotonic() + 1)
            announce(
                f"worker {self.handle.index} (pid {self.pid}) was killed, as it was still running "
                f"{GRACE_SECONDS:g} seconds after SIGTERM. What it had not yet saved is lost."
            )
        if self.handle.is_stopped and not self.is_alive():
            self.handle.endpoint.note_exit()
            self.handle.close()
            # multiprocessing keeps a process, and its pipes, until it has seen the exit status.
            if self.pid is not None and processes.is_reaped(self.pid):
                mp.children().discard(self)

    def _wait_until(self, deadline: float) -> bool:
        # The sentinel only shortens the sleep: the worker's own children hold it open too.
        pause = 0.0001
        while self.is_alive():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if connection.wait([self.sentinel], min(left, 0.05)) and self.is_alive():
                time.sleep(pause := min(2 * pause, 0.05))
        self.exit_status()
        return True

    def terminate(self) -> None:
        self.handle.expect_sigterm()
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        if self.is_alive() and self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _prepare_for_sigterm(handle: WorkerHandle) -> None:
    handle.stop()
    handle.expect_sigterm()
    handle.warn_of_handlers()


def _disown_workers() -> None:
    """Otherwise a forked child that leaves by sys.exit would terminate our workers."""
    mp.children().difference_update([c for c in mp.children() if isinstance(c, RingProcess)])


processes.after_fork_in_child(_disown_workers)
