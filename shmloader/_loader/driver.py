"""The one class that drives an iterator whose workers are on the ring.

    loop -> __next__ -> Driver.next -> torch's _next_data -> Driver.next_result -> rings
                                                          -> Driver.next_indices -> sampler
                                                          -> TaskQueue.put -> rings

The iterator owns its driver, and the driver refers to the iterator only weakly.
"""

import queue
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from shmloader._compat.driven import PlainDriver
from shmloader._compat.iterator import LoaderArguments, LoaderIterator
from shmloader._compat.messages import MessageShape
from shmloader._dataset.inner import describe_inner
from shmloader._dataset.segment import DatasetSegment, WorkerArgs
from shmloader._dataset.size import why_copied
from shmloader._device.mover import Mover
from shmloader._errors import warn
from shmloader._loader.auto_workers import adjust_workers
from shmloader._loader.interrupts import InterruptWatch
from shmloader._loader.loader_state import LoaderState
from shmloader._loader.pinning import PinnedResults
from shmloader._loader.queues import ResultQueue, RingQueue, TaskQueue
from shmloader._loader.seeding import begin_seeded_epoch
from shmloader._loader.tasks import TaskTable
from shmloader._options import Options
from shmloader._pool.board import Board, Learnt
from shmloader._pool.diagnostics import TaskReader
from shmloader._pool.pool import WorkerPool
from shmloader._pool.supervisor import Supervisor
from shmloader._recovery.log import RecoveryLog
from shmloader._recovery.policy import Recovery
from shmloader._recovery.successors import Successors
from shmloader._seeding.progress import Epoch
from shmloader._start.methods import gains_from_template
from shmloader._start.process import RingProcess
from shmloader._start.script_check import ScriptCheck
from shmloader._stats.counters import Counters
from shmloader._stats.stopwatch import Stopwatch
from shmloader._worker.main import main
from shmloader._worker.sharing import SET_UP_TASK

# How long `iter()` waits for workers to import the script. After that, `next()` does.
_SCRIPT_SECONDS = 60.0


class Choices(NamedTuple):
    """Which of DataLoader's settings the program has left to us."""

    workers: bool
    prefetch: bool


class Driver(PlainDriver):
    """Make it as the iterator makes its first worker. `options.start_method` must be set.

    `counters` are the context's.
    """

    def __init__(
        self,
        iterator: LoaderIterator,
        shape: MessageShape,
        result_queue: RingQueue,
        options: Options,
        counters: Counters,
        choices: Choices,
    ) -> None:
        super().__init__(iterator)
        self._iterator, self._shape, self._options = iterator, shape, options
        self._method = str(options.start_method)
        self._auto_counters = counters if choices.workers else None
        self._state = LoaderState.of(iterator.loader)
        self._mover = Mover(options.device) if options.device else None
        if self._mover:
            iterator.turn_pinning_off()
        arguments = iterator.arguments()
        all_counters = Counters.all_for(iterator.loader, counters)

        reader = TaskReader(
            shape.describe_task,
            shape.indices,
            shape.is_stream,
            lambda: why_copied(iterator.dataset),
            lambda index: describe_inner(iterator.dataset, index),
        )
        # Persistent workers start only once, so a template would save them nothing.
        from_template = not arguments.persistent and gains_from_template(self._method)
        self.pool = pool = WorkerPool(
            arguments.workers, arguments.prefetch, options, all_counters, reader, from_template
        )
        # torchdata keeps a state for each worker, so its tasks must go where it sends them.
        if options.seed is not None and arguments.in_order and not shape.with_state:
            pool.board = self._new_board(arguments, choices.prefetch)
        self._board = pool.board.native if pool.board else None
        self._arguments = arguments = replace(
            arguments,
            could_take_a_seed=options.seed is None and not shape.with_state,
            shares_work=bool(pool.board),
        )
        self._stopwatch = Stopwatch(arguments, pool)
        for each in all_counters:
            each.watch(self._stopwatch)

        self._tasks = TaskTable(arguments.in_order)
        has_seed = options.seed is not None
        # The table stays empty unless an option reads it, as its entries slow tiny batches down.
        self._fills_table = bool(self._mover or options.replaces_workers or has_seed)
        self._dataset = DatasetSegment(arguments.workers, iterator.users_objects, has_seed)
        self._script_check = ScriptCheck()
        self._recovery = self._new_recovery(all_counters) if options.replaces_workers else None
        self._results = ResultQueue(pool, shape, self._recovery, supervised=True)
        result_queue.role = self._results
        self._supervisor: Supervisor | None = None  # Made once the workers have started.
        self._is_between_epochs = False
        self._last_result_id = self._delivered_id = 0
        self._epoch: Epoch | None = None  # Only with a seed.

        self._interrupts = InterruptWatch(iterator, pool.processes, self.end)
        iterator.when_gone(_shut_down, pool, self._mover)
        iterator.hand_to(self)

    def _new_board(self, arguments: LoaderArguments, chooses_prefetch: bool) -> Board | None:
        slots, learnt = arguments.workers * arguments.prefetch, Learnt(*self._state.learnt or ())
        # The program may have set another prefetch_factor since it made the loader.
        if not chooses_prefetch or arguments.prefetch != 2:
            learnt = learnt._replace(window=slots)
        return Board.if_room(self.pool.inbox, arguments.workers, slots, learnt)

    def _new_recovery(self, counters: list[Counters]) -> Recovery:
        pool, tasks, log = self.pool, self._tasks.open_tasks, RecoveryLog(self._iterator)
        successors = Successors(pool, self._iterator, self._method, self._dataset, self._stopwatch)
        return Recovery(pool, tasks, successors, self._options, self._shape, log, counters)

    def add_worker(self, call: Any) -> tuple[RingProcess, TaskQueue]:
        """`call` is the worker loop with its arguments. The iterator starts the process."""
        is_pickled = self._method != "fork"
        args = WorkerArgs(call, self._dataset, self._method, may_ask=is_pickled)
        recovery = self._recovery.add_worker(call) if self._recovery else None
        process = self.pool.add_worker(self._method, main, (args, recovery), keep=self._dataset)
        if is_pickled:
            self._script_check.add(process, args)
        self._stopwatch.add(process.handle.endpoint, process.handle.index)
        table = self._tasks if self._fills_table else None
        return process, TaskQueue(self.pool, process.handle.index, table, self._recovery)

    def next(self) -> Any:
        if self._epoch and self._epoch.is_outdated() and self._iterator.loader is not None:
            return self._iterator.start_again(self._iterator.loader)
        if self._mover:
            # The stopwatch takes the mover's time for the step's: it mostly waits for the device.
            batch = self._mover.next_batch(self._next_on_host, self._upcoming_batches)
        else:
            batch = self._next_on_host()
        if self._epoch:
            self._epoch.deliver(self._delivered_id)
        return batch

    def _next_on_host(self) -> Any:
        self._stopwatch.enter_next()
        try:
            self._interrupts.enter_next()
            batch = self._iterator.next_batch()
        except StopIteration:
            self._stopwatch.end_epoch()
            raise
        except KeyboardInterrupt:
            self._interrupts.was_interrupted_in_next = True
            raise
        finally:
            self._interrupts.is_in_next = False
        if self._fills_table:
            self._note_delivery()
        self._stopwatch.leave_next()
        return batch

    def _note_delivery(self) -> None:
        in_order = self._arguments.in_order
        self._delivered_id = self._iterator.last_in_order() if in_order else self._last_result_id
        if (task := self._tasks.deliver(self._delivered_id)) and self._recovery:
            self._recovery.deliver(task)
        if self._board:
            self._board.note_delivery(self._delivered_id)
            self._state.learnt = self._board.learnt()

    def next_result(self) -> Any:
        """The next answer of any worker, which torch keeps until its turn."""
        assert self._supervisor
        began = perf_counter()
        if self._board and self._board.holds_back() and not self._supervisor.arrived():
            self._board.note_starved()
        item = self._supervisor.next_result(self._check)
        if self.pool.inbox.end_wait():
            self._warn_of_shortage(self._supervisor, item)
        if item[0] == SET_UP_TASK:
            item[1].reraise()
        if self._mover:  # Only the mover looks at batches early.
            self._note_arrival(item)
        self._last_result_id = item[0]
        self._stopwatch.note_wait(began, perf_counter())
        return item

    def next_indices(self) -> Any:
        began = perf_counter()
        try:
            if not self._epoch:
                return self._iterator.next_indices()
            indices = self._epoch.next_indices(self._iterator.next_indices)
            self._tasks.next_keys = tuple(self._epoch.keys), self._epoch.count
            return indices
        except StopIteration:
            if not self._arguments.persistent:
                self.pool.inbox.note_last_task()
            raise
        finally:
            self._stopwatch.note_sampler(began)

    def _note_arrival(self, item: Any) -> None:
        if self._shape.is_batch(item):
            self._tasks.note_batch(item[0], self._shape.content(item))

    def _upcoming_batches(self) -> list[Any]:
        """This moves neither the iterator, nor its sampler, nor any state that it saves."""
        for item in self._supervisor.arrived() if self._supervisor else ():
            self._note_arrival(item)
        return self._tasks.upcoming_batches()

    def begin_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The iterator's `__init__` calls this for the first epoch."""
        if self._supervisor is None:
            self._supervisor = self._supervise_new_workers()
        elif self._needs_other_workers():
            self._iterator.construct_again()
            return
        else:
            self._end_last_epoch(self._supervisor)
        self._is_between_epochs = True
        if self._options.seed is not None:
            self._epoch = begin_seeded_epoch(self._iterator.loader, self._options.seed)
        if self._recovery:
            self._recovery.before_epoch()
        with self._stopwatch.starting_an_epoch():
            self._iterator.reset(*args, **kwargs)
        if self._recovery:
            self._recovery.begin_epoch(self._epoch.spares if self._epoch else None)
        self._is_between_epochs = False
        self._supervisor.begin_epoch()
        self.pool.begin_epoch()
        self._interrupts.begin_epoch()

    def _supervise_new_workers(self) -> Supervisor:
        iterator, dataset = self._iterator, self._dataset
        iterator.mute_sigchld()
        source: Any = self._results
        if isinstance(pinned := iterator.results(), queue.Queue):
            source = PinnedResults(pinned)
            self.pool.inbox.note_copies()
        self._script_check.wait(min(iterator.timeout or _SCRIPT_SECONDS, _SCRIPT_SECONDS))
        dataset.workers_started()
        if not iterator.persistent:
            # There is no later epoch to refresh it for. From now on only the handles keep it.
            self._dataset = DatasetSegment()
        if dataset.refusal:
            warn(f"each worker gets its own copy of some of the dataset: {dataset.refusal}.")
        return Supervisor(self.pool, source, self._results.put, iterator.timeout, self._options)

    def _needs_other_workers(self) -> bool:
        """A forked child cannot use its parent's, and num_workers="auto" may want another count."""
        iterator, counters = self._iterator, self._auto_counters
        if not (iterator.is_torchs and iterator.is_kept_by_loader()):
            return False
        return self.pool.is_inherited or bool(
            counters and adjust_workers(iterator.loader, counters)
        )

    def _end_last_epoch(self, supervisor: Supervisor) -> None:
        if self._mover:
            self._mover.end_epoch()
        self._tasks.drop_batches()
        if self._board:
            self._board.withdraw_all()
            for task in self._tasks.open_tasks():
                task.is_owed &= not task.is_on_board  # Or a successor would be given them.
        if self._is_between_epochs:
            # An interrupt cut the last reset short. The iterator would take the workers' answers
            # to that reset for answers to this one, and then an old epoch's batches for new ones.
            supervisor.discard_results(self._check)
        self._dataset.refresh()

    def _check(self) -> None:
        """Raises if the workers can no longer answer. A wait calls it several times a second."""
        pool, stopwatch = self.pool, self._stopwatch
        try:
            self._script_check.poll()
        except Exception as error:
            pool.fail(error)
        try:
            pool.check(self._recovery.survive if self._recovery else None)
        except Exception:
            if pool.failure:
                self._iterator.retire()
            raise
        if self._iterator.pin_thread_died():
            raise RuntimeError("Pin memory thread exited unexpectedly")
        stopwatch.collect()
        if not stopwatch.is_starting:
            stopwatch.worker_cores = pool.worker_cores() or stopwatch.worker_cores
            stopwatch.threads.look(pool.processes[0].pid)
        if "growth" not in self._state.warned_of and (growth := pool.describe_growth()):
            self._state.warn_once("growth", growth)

    def _warn_of_shortage(self, supervisor: Supervisor, item: Any) -> None:
        cure = "Raise that limit, or lower num_workers, prefetch_factor or the batch size."
        try:
            for handle in self.pool.handles:
                if reason := handle.endpoint.shortage():
                    self._state.warn_once("shortage", f"worker {handle.index} {reason}. {cure}")
        except BaseException:
            supervisor.put_back(item)  # The program has made this warning an error.
            raise

    def end(self) -> None:
        """End the workers and free the batches, while something still refers to the iterator."""
        self._iterator.end()
        self._supervisor = None
        self._tasks.drop_batches()


def _shut_down(pool: WorkerPool, mover: Mover | None) -> None:
    try:
        if mover:
            mover.end_epoch()
    finally:
        pool.shut_down()
