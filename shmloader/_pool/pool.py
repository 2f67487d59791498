"""The workers of one iterator: their processes, their segments and their failures.

Neither this module nor any that it imports knows of torch. The driver connects it to a DataLoader.
"""

import copy
import math
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from shmloader import _core
from shmloader._compat.mp import Inherited
from shmloader._errors import ShmLoaderError
from shmloader._options import Options
from shmloader._os import cores, files, memory
from shmloader._pool import diagnostics
from shmloader._pool.board import Board
from shmloader._pool.sizing import allocate_arena, allocate_claims, allocate_segment
from shmloader._start.methods import create_process
from shmloader._start.process import GRACE_SECONDS, RingProcess
from shmloader._start.ranks import local_ranks
from shmloader._start.worker_handle import CountsBatches, WorkerHandle
from shmloader._switches import hooks_are_off
from shmloader._worker.config import WorkerConfig

# Memory from an earlier iterator goes back if the first batch takes longer than this.
_WARM_SECONDS = 1.0


class WorkerPool:
    """`size` workers, with up to `prefetch` unanswered tasks each.

    With `from_template`, workers that do not fork are started by the template process.
    """

    # The pool that began an epoch last. Only its arena keeps a reserve of memory while idle.
    _latest: ClassVar["weakref.ref[WorkerPool] | None"] = None

    def __init__(
        self,
        size: int,
        prefetch: int,
        options: Options,
        counters: Sequence[CountsBatches],
        tasks: diagnostics.TaskReader,
        from_template: bool = False,
    ) -> None:
        self.processes: list[RingProcess] = []
        self.inbox = _core.Inbox(from_template)
        self.board: Board | None = None  # Set before the first worker is added, if at all.
        self._counters = counters
        self.is_shut_down = False
        # Only copies of it are raised, as its traceback would keep the iterator alive.
        self.failure: Exception | None = None
        self._size, self._prefetch, self._options = size, prefetch, options
        self._tasks, self._from_template = tasks, from_template
        self._ranks = local_ranks()
        self._owner = _core.Owner()
        self._has_begun = self._has_replaced = False
        self._files: list[files.ReadOnlyFile] | None = None
        self._warm_until = time.monotonic() + _WARM_SECONDS
        self._oom_kills = memory.host_memory().oom_kills()

    @property
    def handles(self) -> list[WorkerHandle]:
        return [process.handle for process in self.processes]

    def add_worker(
        self,
        start_method: str,
        main: Callable[..., None],
        arguments: Sequence[object],
        keep: object = None,
        in_place_of: int | None = None,
    ) -> RingProcess:
        """Allocate a worker's segment, and return its process, which is not yet started.

        The process will call `main(config, *arguments)`. `keep` stays alive until it has ended.
        To replace a worker, give its number as `in_place_of`.
        """
        index = len(self.processes) if in_place_of is None else in_place_of
        ring_bytes = self._options.ring_bytes
        arena = self._arena() or allocate_arena(ring_bytes, self._size, self._ranks, self._prefetch)
        endpoint = self.inbox.connect(index, allocate_segment(ring_bytes, index), arena)
        if in_place_of is not None:
            self._has_replaced = True
            self._clear_up(self.processes[index])
            self.inbox.interrupt()  # A pin thread that is asleep has not asked this worker to ring.
        claims = allocate_claims(arena, index) if self._options.replaces_workers else None
        if claims:
            endpoint.expect_claims(claims)
        handle = WorkerHandle(index, endpoint, self._counters, keep)
        handle.files_to_pass.append(claims)
        assert handle.reports
        segment, own_bell, trainer_bell = endpoint.worker_fds()
        config = WorkerConfig(
            segment=Inherited(segment),
            own_bell=list(map(Inherited, own_bell)),
            trainer_bell=list(map(Inherited, trainer_bell)),
            arena=Inherited(arena.fileno()),
            arena_shape=arena.shape(),
            reports=Inherited(handle.reports.write_fd()),
            index=index,
            workers=self._size,
            ranks=self._ranks,
            prefetch=self._prefetch,
            trainer_pid=os.getpid(),
            start="spawn" if self._from_template else start_method,
            hooks=not hooks_are_off(),
            files=self._inherited_files(start_method, anew=in_place_of is not None),
            options=self._options,
            claims=Inherited(claims.fileno()) if claims else None,
            board=self.board.config() if self.board else None,
        )
        process = create_process(start_method, self._from_template, main, config, *arguments)
        process.adopt(handle)
        self.processes[index : index + 1] = [process]
        return process

    def _inherited_files(self, start_method: str, anew: bool) -> list[files.ReadOnlyFile] | None:
        """The offsets are read here, as this process may move them again before a worker runs."""
        if self._tasks.is_stream:
            return []  # Workers may be sharing a stream out among themselves by its offset.
        if start_method == "fork" and (anew or self._files is None):
            self._files = files.read_only_files()
        return self._files

    @staticmethod
    def _clear_up(dead: RingProcess) -> None:
        # A worker that has timed out in the kernel may not be gone yet, so its blocks stay taken.
        dead.handle.close(after_death=not dead.is_alive())
        dead.handle.stop()
        dead.join(0)

    def _arena(self) -> _core.TrainerArena | None:
        """Only the endpoints hold the arena, so it is let go when the last of them closes."""
        return next(filter(None, (handle.endpoint.arena() for handle in self.handles)), None)

    def begin_epoch(self) -> None:
        if (earlier := WorkerPool._latest and WorkerPool._latest()) and earlier is not self:
            earlier.inbox.allow_reserve(False)
        WorkerPool._latest = weakref.ref(self)
        self.inbox.allow_reserve(True)
        _core.drop_warm_arena()  # These workers have an arena, and will now be filling it.
        if self._has_begun:  # For the first epoch, the count is from before the workers started.
            self._oom_kills = memory.host_memory().oom_kills()
        self._has_begun = True

    def receive(self, timeout: float | None) -> Any:
        """The next result from any worker, or None. A failure is kept for `check` to raise."""
        if self.failure:
            # The rings may be corrupt, so leave them alone.
            time.sleep(min(0.1, 0.1 if timeout is None else timeout))
        else:
            try:
                if (item := self.inbox.receive(timeout)) is not None:
                    return item
            except (ShmLoaderError, MemoryError) as error:
                self.fail(type(error)(f"cannot receive a batch: {error}"))
        self._check_owner()
        return None

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error

    def check(self, survive: Callable[[RingProcess], None] | None = None) -> None:
        """Raise the failure that has ended this pool, if there is one.

        A worker's death is a failure, unless `survive` is there to deal with it.
        """
        self._check_owner()
        if time.monotonic() > self._warm_until:
            self._warm_until = math.inf
            self.inbox.forget_earlier_need()
        for process in self.processes.copy():
            process.handle.warn_of_handlers()
            if self.failure or not process.has_died():
                continue
            if survive:
                survive(process)
            else:
                self.fail(self.describe_death(process).error())
        if self.failure:
            raise copy.copy(self.failure)

    def describe_death(self, process: RingProcess, spares: Sequence[Any] = ()) -> diagnostics.Death:
        return diagnostics.describe_death(
            process, self.processes, self._reader(), self._oom_kills, spares
        )

    def _reader(self) -> diagnostics.TaskReader:
        return replace(self._tasks, on_board=self.board.native.task) if self.board else self._tasks

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that has the workers."""
        return self._owner.inherited()

    def _check_owner(self) -> None:
        if self.is_inherited:
            raise ShmLoaderError(
                "this DataLoader's workers belong to the process that this one was forked from. "
                "Make a new DataLoader here."
            )

    def busy_workers(self) -> list[RingProcess]:
        """The workers that have a task, or a result that has not been received."""
        running = (it for it in self.processes if not (it.handle.may_exit or it.handle.is_vacant))
        return [process for process in running if not process.handle.endpoint.drained()]

    def has_work(self) -> bool:
        # In this order: a task leaves the board only through a worker that is busy by then.
        return bool((self.board and self.board.native.has_unsettled()) or self.busy_workers())

    def worker_cores(self) -> set[int]:
        """The cores on which any running worker may run."""
        pids = [it.pid for it in self.processes if it.pid and not it.handle.may_exit]
        return set().union(*map(cores.affinity, pids))

    def describe_growth(self) -> str:
        """Empty unless the workers' memory grows in a way that the user should know of."""
        statuses = [handle.endpoint.status() for handle in self.handles]
        is_due = diagnostics.growth_needs_a_warning(statuses)
        return diagnostics.describe_growth(statuses, self._tasks) if is_due else ""

    def describe_busy_workers(self) -> str:
        text = diagnostics.describe_workers(self.busy_workers(), self._reader())
        if self._has_replaced:
            text += "\nA worker that has died may have held a lock which the others wait for."
        return text

    def shut_down(self) -> None:
        """End the workers in torch's way, unless torch has. Kill those that outlast that."""
        self.is_shut_down = True
        for handle in self.handles:
            handle.stop()
        patient = [process for process in self.processes if not process.handle.is_terminated]
        for process in patient:
            process.join(GRACE_SECONDS)
        for process in patient:
            process.terminate()
        for process in self.processes:
            process.join()
        for handle in self.handles if not self.is_inherited else ():
            handle.warn_of_handlers()
