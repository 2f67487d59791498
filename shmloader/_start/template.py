"""Starts spawned workers from the template (`template_server.py`), and keeps the template fit.

A worker that the template cannot start is spawned in the ordinary way.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import site
import sys

from shmloader._compat import mp, spawning
from shmloader._os import inheritance, processes, signals
from shmloader._start.modules import WORKER_MODULES
from shmloader._start.ranks import local_ranks
from shmloader._start.requests import ForkRequest

# A template that takes longer to answer is given up. The supervisor watches an ordinary start.
_PATIENCE_SECONDS = 300

# As under spawn and forkserver, these modules are imported before the program's path can hide any
# that they need. If a later import fails, an ordinary worker meets that error and reports it.
_PROGRAM = """
import multiprocessing.forkserver, multiprocessing.spawn, sys
sys.path[:] = sys.argv[1:]
del sys.argv[1:]
try:
    from shmloader._start.template_server import prepare, serve
    prepare({modules})
except Exception:
    sys.exit(1)
serve{arguments}
"""

# The templates that no thread is using: nearly always one. Taking one out needs no lock.
_available: list["_Template"] = []
# What ends each template that we have not reaped, by its pid.
_unreaped: dict[int, "mp.Finalize[None]"] = {}
# The settings under which a template cannot do its job.
_failed: list[object] = []


def _settings() -> object:
    """A template can stand in for a new interpreter only while this stays equal."""
    # Installing a package can add an import hook, which only a new interpreter would have.
    installed = [
        os.stat(path).st_mtime_ns for path in site.getsitepackages() if os.path.isdir(path)
    ]
    return spawning.python_command(), list(sys.path), installed, inheritance.inherited_state()


def _imported_before_torch() -> list[str]:
    earlier = itertools.takewhile(lambda name: not name.startswith("torch."), list(sys.modules))
    return [name for name in earlier if "." not in name and name not in sys.stdlib_module_names]


class _Template:
    """Make it with the job's signals blocked. Once it is closed, it ends with its last worker."""

    def __init__(self, settings: object) -> None:
        self.settings = settings
        self._has_forked = False
        for pid in list(_unreaped):
            _reap(pid)
        requests, self._requests = multiprocessing.Pipe(duplex=False)
        self._replies, replies = multiprocessing.Pipe(duplex=False)
        with requests, replies:
            fds = requests.fileno(), replies.fileno()
            program = _PROGRAM.format(
                modules=WORKER_MODULES, arguments=(os.getpid(), local_ranks(), *fds)
            )
            path = [entry for entry in sys.path if isinstance(entry, str)]
            self._pid = spawning.execute([*spawning.python_command(), "-c", program, *path], fds)
        # A negative priority runs at exit once the workers have ended.
        _unreaped[self._pid] = mp.Finalize(None, _end, (self._pid,), exitpriority=-1)

    def tell(self, message: object) -> bool:
        """False if the template has gone, or has said that it is unfit."""
        with contextlib.suppress(OSError, EOFError):
            if not self._replies.poll():
                self._requests.send(message)
                return True
            if self._replies.recv() is False:
                _failed[:] = [self.settings]
        return False

    def fork(self, request: ForkRequest) -> int | None:
        """The new worker's pid, or None. A template that is gone or unfit is closed."""
        answer: int | None = False
        try:
            with contextlib.suppress(EOFError):
                if self.tell(request) and self._replies.poll(_PATIENCE_SECONDS):
                    answer = self._replies.recv()
                    self._has_forked |= bool(answer)
                    if answer is False:
                        _failed[:] = [self.settings]
        finally:
            if answer is False:
                self.close()
                if not self._has_forked:
                    _end(self._pid)  # It may be in the middle of its imports.
        return answer or None

    @property
    def is_closed(self) -> bool:
        return self._requests.closed

    def close(self) -> None:
        self._requests.close()
        self._replies.close()


def _reap(pid: int) -> bool:
    """Whether the template has ended. If not, it is still our child and `pid` is safe to use."""
    with contextlib.suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            return False
    if finalizer := _unreaped.pop(pid, None):
        finalizer.cancel()
    return True


def _end(pid: int) -> None:
    if not _reap(pid):
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
        _reap(pid)


class TemplateStart:
    """Starts one worker. The template does not expire while its dataset is being pickled."""

    def __enter__(self) -> spawning.Starter:
        self._mask = signals.block(())
        self._template: _Template | None = None
        with contextlib.suppress(IndexError):
            self._template = _available.pop()
            self._template.tell(True)
        return self._start

    def __exit__(self, *error: object) -> None:
        template, self._template = self._template, None
        if template and template.tell(False):
            _available.append(template)
        elif template:
            template.close()

    def _start(self, launch: spawning.Launch) -> int | None:
        files = list(filter(None, map(inheritance.OpenFile.of, launch.descriptors)))
        exit_pipe, settings = inheritance.OpenFile.of(launch.exit_pipe), _settings()
        if len(files) < len(launch.descriptors) or not exit_pipe or settings in _failed:
            return None
        request = ForkRequest(launch, files, exit_pipe, _imported_before_torch())
        if template := self._template:
            if template.settings == settings:
                pid = self._fork(template, request)
                if not template.is_closed or settings in _failed:
                    return pid
            template.close()
        try:
            template = self._template = _Template(settings)
        except OSError:
            return None
        if not (pid := self._fork(template, request)):
            template.close()
            _failed[:] = [settings]
        return pid

    def _fork(self, template: _Template, request: ForkRequest) -> int | None:
        """A new template answers only after its imports, so Ctrl-C must work meanwhile."""
        blocked = signals.set_mask(self._mask)
        try:
            return template.fork(request)
        finally:
            signals.set_mask(blocked)


def _forget_templates() -> None:
    while _available:
        _available.pop().close()
    _unreaped.clear()


processes.after_fork_in_child(_forget_templates)
