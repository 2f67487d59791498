"""Keeps an epoch going past dead workers and bad samples, as far as the options allow."""

import pickle
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shmloader._codec.tasks import send_task
from shmloader._compat.messages import EndOfIterable, MessageShape
from shmloader._errors import ShmLoaderError, warn
from shmloader._indices import snapshot
from shmloader._options import Options
from shmloader._pool.diagnostics import Death
from shmloader._pool.pool import WorkerPool
from shmloader._pool.sending import send
from shmloader._pool.supervisor import Echo
from shmloader._pool.task import Task
from shmloader._recovery.bad_samples import BadSamples
from shmloader._recovery.journal import Journal, is_rehearsal
from shmloader._recovery.log import RecoveryLog
from shmloader._recovery.messages import BadIndices, Report, Resumption, Spares
from shmloader._recovery.replay import WorkerRecovery
from shmloader._recovery.successors import Successors
from shmloader._start.process import RingProcess
from shmloader._stats.counters import Counters
from shmloader._worker.sharing import SET_UP_TASK

# The spares are so many indices from each of an epoch's first tasks.
_SPARES_PER_TASK = 8

_WITHOUT_REHEARSALS = (
    "\nSeveral workers in a row have died while loading earlier batches again, which restores the "
    "random generators. The next one goes on without that step, so its random draws may differ."
)


def options_for(wanted: Options, shape: MessageShape, iterator_is_known: bool) -> Options:
    """What can be had of `wanted` with this loader. Raises if workers cannot be replaced."""
    if wanted.watches_samples and not shape.is_understood:
        raise ShmLoaderError(
            "max_restarts, max_bad_samples, sample_timeout and seed cannot be used here: shmloader "
            "does not know this loader's worker loop."
        )
    if wanted.max_bad_samples and shape.is_stream:
        warn("max_bad_samples has no effect on an IterableDataset, whose samples have no indices.")
        wanted = replace(wanted, max_bad_samples=0)
    if wanted.replaces_workers and (not iterator_is_known or shape.with_state):
        reason = (
            "torchdata's workers send their state in increments, which a successor cannot continue"
            if shape.with_state
            else "shmloader does not know this loader's iterator"
        )
        raise ShmLoaderError(f"max_restarts and max_bad_samples cannot be used here: {reason}.")
    return wanted


class Recovery:
    """`open_tasks()` gives the task table's entries, oldest first."""

    def __init__(
        self,
        pool: WorkerPool,
        open_tasks: Callable[[], list[Task]],
        successors: Successors,
        options: Options,
        shape: MessageShape,
        log: RecoveryLog,
        counters: Sequence[Counters],
    ) -> None:
        self._pool, self._open_tasks, self._successors = pool, open_tasks, successors
        self._options, self._shape, self._counters = options, shape, counters
        self._bad, self._log = BadSamples(options.max_bad_samples, counters, log), log
        self._journals: list[Journal] = []
        self._lock = threading.RLock()  # For the journals and `is_owed`: see `unwrap`.
        self._held: list[Task] | None = None  # If a list, it takes the tasks in place of a worker.
        # By worker, a dead process and the account of its death, until a successor has started.
        # Ctrl-C may break into that start. The account is empty for an exit that we had asked for.
        self._forgiven: dict[int, tuple[RingProcess, str]] = {}
        self._restarts = 0  # In this epoch, as are the next four.
        self._deaths: Counter[Any] = Counter()  # By sample.
        self._killers: set[int] = set()  # Tasks that have killed a worker at no known sample.
        self._suspects: set[int] = set()  # Those whose samples are still to be tried alone.
        self._spares = Spares()

    def add_worker(self, call: Any) -> WorkerRecovery:
        self._successors.calls.append(call)
        self._journals.append(Journal(self._shape.is_stream))
        return WorkerRecovery(Resumption(), self._successors.are_persistent)

    def before_epoch(self) -> None:
        self._restarts = 0
        if self._options.max_bad_samples:
            self._held = []  # Until we know the spares, which must come first.

    def begin_epoch(self, spares: list[Any] | None) -> None:
        """Call this once the iterator has put its first tasks. A seed may have fixed `spares`."""
        self._bad.begin_epoch()
        self._deaths.clear()
        self._killers.clear()
        self._suspects.clear()
        held, self._held = self._held, None
        if held is None:
            return
        first = (self._shape.indices(task.message) or [] for task in held)
        self._spares = Spares(spares or [it for task in first for it in task[:_SPARES_PER_TASK]])
        self._tell_all(self._spares)
        for task in held:
            self._send(task)

    def send(self, task: Task) -> None:
        if task.id is not None:
            task.message = task.id, snapshot(task.message[1])
            if self._held is not None:
                return self._held.append(task)
        return self._send(task)

    def _send(self, task: Task) -> None:
        with self._lock:
            if task.id is not None and self._journals[task.given_to].stream_has_ended:
                return  # The worker would not answer it.
            task.is_owed = True
        try:
            send(self._pool, task)
        except Exception:
            task.is_owed = False
            raise

    def _tell_all(self, notice: Spares | BadIndices) -> None:
        for handle in self._pool.handles:
            send_task(handle.endpoint, notice)

    def _owed_by(self, worker: int) -> list[Task]:
        owed = (task for task in self._open_tasks() if task.is_owed and not task.is_on_board)
        return [task for task in owed if task.given_to == worker]

    def unwrap(self, item: Any) -> Any:
        """The result as the iterator expects it, or None. The pin thread may call this."""
        label, answer = item
        if isinstance(label, ShmLoaderError):
            self._pool.fail(label)
            return None
        if type(label) is Echo:
            return item
        data, worker, fields = answer
        report = Report(*fields) if fields else None
        with self._lock:
            if report and report.generation != self._journals[worker].generation:
                return None  # Its worker has been replaced, so it will come again.
            task_id = self._shape.task_id(item)
            if self._pool.board and not self._is_owed(task_id):
                return None  # A successor and a worker that had shared this task have both done it.
            self._note_answer(task_id, worker, report)
            if isinstance(data, EndOfIterable):
                self._note_end_of_stream(worker)
        return label, data

    def _is_owed(self, task_id: int | None) -> bool:
        return task_id in (None, SET_UP_TASK) or any(
            it.is_owed for it in self._open_tasks() if it.id == task_id
        )

    def _note_answer(self, task_id: int | None, worker: int, report: Report | None) -> None:
        journal, own = self._journals[worker], self._owed_by(worker)
        ids = [task.id for task in own]
        if task_id in ids:
            # A worker answers in order, but an exception in the trainer may have lost some answers.
            answered = own[: ids.index(task_id) + 1]
        else:
            answered = [it for it in self._open_tasks() if it.id == task_id and task_id is not None]
        for task in answered:
            task.is_owed = False
            journal.note_answer(task)
        if report:
            for task in answered[-1:]:
                task.findings = report.findings
                journal.note_draws(task, report.states)
            journal.note_report(report, is_start=task_id is None)

    def _note_end_of_stream(self, worker: int) -> None:
        self._journals[worker].stream_has_ended = True
        for task in self._owed_by(worker):
            task.is_owed = task.id is None

    def deliver(self, task: Task) -> None:
        """Raises in place of a batch that has needed more bad samples than are allowed."""
        if task.findings:
            self._bad.count(pickle.loads(task.findings))

    def survive(self, process: RingProcess) -> None:
        """Replace a worker that has died, or else fail the pool."""
        worker = process.handle.index
        if process.handle.endpoint.has_results():
            return  # Those are received first.
        self._take_back_from_board(worker)
        is_needed = any(task.is_owed and task.is_on_board for task in self._open_tasks())
        if not is_needed and not self._owed_by(worker):
            process.handle.is_vacant = True
            return  # It is replaced when it gets a task.
        death = self._pool.describe_death(process, self._spares.indices)
        is_judged = worker in self._forgiven and (
            self._forgiven[worker][0] is process or process.pid is None
        )
        if not is_judged and (refusal := self._forgive(death, process)):
            self._pool.fail(death.error(refusal))
            return
        try:
            self._replace(worker)
        except Exception as error:
            self._pool.fail(death.error(f"Its successor could not be started: {error!r}."))
            return
        if account := self._forgiven.pop(worker)[1]:
            for counters in self._counters:
                counters.restarts += 1
            self._log.restart(account)

    def _forgive(self, death: Death, process: RingProcess) -> str:
        """Returns why that cannot be done, or ""."""
        activity, account = death.activity, death.details
        if activity.task_id in self._suspects and not activity.place:
            # It has tried each sample of that task alone, and has then exited, as it should.
            self._forgiven[death.worker] = process, ""
            self._suspects.remove(activity.task_id)
            return ""
        if is_rehearsal(activity.task_id):  # It may be of another epoch, so no budget is for it.
            journal = self._journals[death.worker]
            with self._lock:
                journal.note_death_in_rehearsal()
                account += "" if journal.rehearsals else _WITHOUT_REHEARSALS
        elif refusal := self._judge(death):
            return refusal
        self._forgiven[death.worker] = process, account
        self._successors.stopwatch.note_death(
            process.handle.endpoint, activity.indices, self._options.sample_timeout
        )
        return ""

    def _take_back_from_board(self, worker: int) -> None:
        """Its successor will load each task whole in which a dead worker had a part."""
        ids = self._pool.board.native.withdraw_from(worker) if self._pool.board else []
        with self._lock:
            for task in self._open_tasks():
                if task.is_on_board and task.id in ids:
                    task.is_on_board, task.given_to = False, worker

    def _replace(self, worker: int) -> None:
        with self._lock:
            owed = self._owed_by(worker)
            resumption = self._journals[worker].resumption(owed)
        resumption.bad, resumption.spares = BadIndices(self._bad.fatal), self._spares
        resumption.suspects = set(self._suspects)
        process = self._successors.make(worker, resumption)
        for task_id, rehearsal in self._journals[worker].rehearsals.items():
            send_task(process.handle.endpoint, (task_id, rehearsal.indices))
        for task in owed:
            send_task(process.handle.endpoint, task.to_send())
        self._successors.start(process)

    def _judge(self, death: Death) -> str:
        """Why the worker may not be replaced, or ""."""
        most, skips = self._options.max_restarts, self._options.max_bad_samples > 0
        may_restart = self._restarts < most
        samples = self._samples_of(death)
        self._deaths.update(samples)
        if len(samples) > 1 and (task_id := death.activity.task_id) is not None:
            is_new = task_id not in self._killers
            self._killers.add(task_id)
            self._suspects.add(task_id)
            if is_new and skips and not may_restart:
                return ""  # The successor will find the sample.
        elif samples and (self._deaths[samples[0]] > 1 or (skips and not may_restart)):
            if not skips:
                return "The same sample has now killed a worker twice, so it is not tried again."
            if self._deaths[samples[0]] > len(self._journals) + 2:
                return "Workers do not recognise this index as a bad one. Use ints or strings."
            # Workers are still at an epoch that the loop has left. Nobody will get that batch.
            is_abandoned = any(task.id is None for task in self._owed_by(death.worker))
            if not self._bad.condemn(samples[0], death, is_free=is_abandoned):
                return f"That is {self._bad.beyond_the_budget}."
            self._tell_all(BadIndices(samples))
            return ""
        elif not samples and death.activity.place > 0 and skips:
            return ""  # Another worker has done its task meanwhile, and the board has moved on.
        if not may_restart:
            if not most:
                return "The worker was not at a sample, so only max_restarts could replace it."
            return f"This epoch has had the {most} restarts that max_restarts allows."
        self._restarts += 1
        return ""

    def _samples_of(self, death: Death) -> list[Any]:
        """Keys for the samples that the worker was loading."""
        activity = death.activity
        if self._shape.is_stream:
            return [(activity.task_id, activity.place)] * (activity.place > 0)
        return list(dict.fromkeys(activity.indices))
