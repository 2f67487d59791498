"""The template: a process that imports torch once, and forks each worker that spawn would start.

It runs none of the user's code. Each worker imports the script and unpickles the dataset itself, so
no state passes from one epoch to the next. The job's signals stay blocked here, which is also how a
worker expects to begin.
"""

import contextlib
import gc
import importlib
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from shmloader import _core
from shmloader._compat import spawning
from shmloader._os import inheritance, memory
from shmloader._start import as_if_new
from shmloader._start.requests import ForkRequest

# With no worker for this long, the template stays only if it is small beside the trainer.
_IDLE_SECONDS = 2.0
_TICK_SECONDS = 0.1
# On the wake-up pipe, any other byte is a signal's number.
_UNFIT = b"\0"
# As for an arena: what is idle may take an eighth of the free memory, and for long only a tenth of
# the trainer's.
_SPARE_FRACTION, _RESERVE_FRACTION = 8, 10


def prepare(modules: list[str]) -> None:
    show, warnings.showwarning = warnings.showwarning, lambda *_: None  # The trainer showed them.
    for name in modules:
        importlib.import_module(name)
    warnings.showwarning = show
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False  # These unload torch's operators, which would copy their pages.
    # A collection would write to every object, and so give each worker a copy of all of them.
    gc.freeze()


def serve(trainer: int, ranks: int, requests: int, replies: int) -> NoReturn:
    """Answers each ForkRequest with the new worker's pid.

    The answer is None if this request cannot be met. False, asked for or not, is the last
    answer: this template cannot serve the program.
    """
    template = _Template(trainer, ranks, Connection(requests), Connection(replies))
    request = template.run()
    as_if_new.run(request.launch, request.before_torch, template.report_unfit)


class _Template:
    def __init__(self, trainer: int, ranks: int, requests: Connection, replies: Connection) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._requests, self._replies = requests, replies
        self._exit_pipes: dict[int, int] = {}  # By the pid of a worker.
        self._held = True  # Whether the trainer is about to ask for a worker.
        self._last_used = time.monotonic()
        self._woken, self._wake_up = os.pipe()
        os.set_blocking(self._wake_up, False)
        signal.set_wakeup_fd(self._wake_up)
        self._wake_up_file = inheritance.OpenFile.of(self._wake_up)
        self._usual_sigchld = signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> ForkRequest:
        """Returns only in a new worker."""
        while _core.process_running(self._trainer) and (self._exit_pipes or self._is_wanted()):
            sources: list[Connection | int] = [self._woken]
            ready = wait(sources + [self._requests] * (not self._requests.closed), _TICK_SECONDS)
            if self._woken in ready and _UNFIT in os.read(self._woken, 4096):
                self._resign()
            self._reap()
            if self._requests in ready and (request := self._answer()):
                return request
        os._exit(0)

    def report_unfit(self) -> None:
        """A worker calls this if the template cannot serve the user's script."""
        with contextlib.suppress(OSError):
            if self._wake_up_file:
                os.write(self._wake_up_file.reopen(at_least=0), _UNFIT)

    def _resign(self) -> None:
        self._requests.close()
        with contextlib.suppress(OSError):
            self._replies.send(False)

    def _is_wanted(self) -> bool:
        if self._requests.closed:
            return False
        idle = time.monotonic() - self._last_used
        if self._held or idle < _TICK_SECONDS:
            return True
        if not inheritance.has_the_streams_of(self._trainer):
            return False  # The reader of an old stream may be waiting for its end.
        own, trainer = memory.private_bytes(os.getpid()), memory.private_bytes(self._trainer)
        room = memory.host_memory().headroom()
        free = room.size // self._ranks if room else sys.maxsize
        if idle < _IDLE_SECONDS:
            return own < free // _SPARE_FRACTION
        return own < trainer // _RESERVE_FRACTION and trainer < free

    def _reap(self) -> None:
        while self._exit_pipes and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if (exit_pipe := self._exit_pipes.pop(ended[0], None)) is not None:
                spawning.report_exit(exit_pipe, ended[1])
                os.close(exit_pipe)
                self._last_used = time.monotonic()

    def _answer(self) -> ForkRequest | None:
        try:
            request = self._requests.recv()
            if not isinstance(request, ForkRequest):
                self._held = request
            elif threading.active_count() > 1:  # As under a debugger.
                self._resign()
            elif (pid := self._fork(request)) == 0:
                return request
            else:
                self._replies.send(pid)
        except (EOFError, OSError):
            self._requests.close()
        return None

    def _fork(self, request: ForkRequest) -> int | None:
        own = {self._requests.fileno(), self._replies.fileno(), self._woken, self._wake_up}
        own.update(self._exit_pipes.values())
        numbers = [file.fd for file in request.files]
        # An import may have opened a file under such a number.
        if any(map(inheritance.is_open, set(numbers) - own)):
            return None
        opened: list[int] = []
        with contextlib.suppress(OSError):
            for file in (*request.files, request.exit_pipe):
                opened.append(file.reopen(at_least=max(numbers) + 1))
            if pid := os.fork():
                self._exit_pipes[pid] = opened.pop()
            else:
                self._leave_to_worker(dict(zip(numbers, opened, strict=False)))
            _close_all(opened)
            return pid
        _close_all(opened)
        return None

    def _leave_to_worker(self, sources: dict[int, int]) -> None:
        """Undo all that makes this process the template, and put each descriptor at its number."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._usual_sigchld)
        self._requests.close()
        self._replies.close()
        _close_all([self._woken, self._wake_up, *self._exit_pipes.values()])
        for number, source in sources.items():
            os.dup2(source, number)


def _close_all(descriptors: list[int]) -> None:
    for fd in descriptors:
        os.close(fd)
