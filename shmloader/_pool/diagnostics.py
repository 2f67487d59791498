"""What the user is told about a worker that has died or is stuck."""

import re
import signal
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from shmloader import _core
from shmloader._errors import WorkerDiedError
from shmloader._indices import index_key, short_form
from shmloader._os import memory, processes, signals
from shmloader._sizes import format_size
from shmloader._start.process import RingProcess
from shmloader._start.worker_handle import WorkerHandle

_PROBE_SECONDS = 1.5
# A longer task's indices are left out where we know the one sample.
_SHORT_TASK = 8
_LEAK = (
    "The likely cause is a leak, or a cache with no bound, in the dataset, its transforms or the "
    "collate function."
)


@dataclass(frozen=True)
class TaskReader:
    """What a pool is told of its tasks and their dataset. A stream's tasks have no `indices`."""

    describe: Callable[[Any], str]
    indices: Callable[[Any], list[Any] | None] = lambda task: None
    is_stream: bool = False
    why_copied: Callable[[], str] = lambda: ""
    describe_inner: Callable[[Any], str] = lambda index: ""
    on_board: Callable[[int], Any] = lambda task_id: None


@dataclass(frozen=True)
class Activity:
    """What a worker is doing, or was doing as it died."""

    text: str
    task_id: int | None = None
    # One more than its sample's position, or negative in a call for many samples, or else 0.
    place: int = 0
    indices: Sequence[Any] = ()  # The keys of those that it is loading.


@dataclass(frozen=True)
class Death:
    worker: int
    exitcode: int | None
    activity: Activity
    cause: str  # Such as "its worker was killed by SIGSEGV".
    stock_wording: str
    details: str

    def error(self, note: str = "") -> WorkerDiedError:
        error = WorkerDiedError("\n".join(filter(None, (self.stock_wording, self.details, note))))
        error.worker, error.exitcode = self.worker, self.exitcode
        error.index = self.activity.indices[0] if len(self.activity.indices) == 1 else None
        return error

    def reraise(self, note: str) -> NoReturn:
        raise self.error(f"That is {note}.")


def describe_death(
    process: RingProcess,
    workers: Sequence[RingProcess],
    tasks: TaskReader,
    oom_kills_before: int | None,
    spares: Sequence[Any],
) -> Death:
    code = process.exit_status()
    timed_out = process.handle.endpoint.status().timed_out
    # Stacks that were asked for end with a NUL. Only a timeout's belong to the death.
    reports = process.handle.read_reports()
    report = _tidy((reports.rstrip("\0") if timed_out else reports).rpartition("\0")[2])
    if timed_out:
        how = "was killed for taking longer than sample_timeout"
    elif code is None:
        how = "ended, with a status that something else collected,"
    elif cause := signals.cause_of(code):
        how = f"was killed by {cause}"
    else:
        how = f"exited with code {code}"
    activity = _activity(process.handle, tasks, spares)
    lines = [f"DataLoader {_name(process)} {how} {activity.text}."]
    if code and code == signals.BUS_ERROR:
        lines.append(
            "shmloader's own segments cannot cause SIGBUS. Look for a mapped file that was "
            "truncated, or for the dataset's own use of /dev/shm."
        )
    if code and code == signals.KILLED and not timed_out:
        lines.append(_oom_verdict(oom_kills_before, memory.host_memory().oom_kills()))
        if growth := describe_growth([it.handle.endpoint.status() for it in workers], tasks):
            lines.append(f"Before that, shmloader saw that {growth}")
    if report:
        lines.append(report)
    elif code == 1 and process.handle.endpoint.status().phase is _core.Phase.START_UP:
        lines.append(
            "Its own traceback, if it had one, is on stderr. With spawn and forkserver, a script "
            "must keep its work under `if __name__ == '__main__':`."
        )
    cause, wording = f"its worker {how.rstrip(',')}", _stock_wording(process.pid, code)
    return Death(process.handle.index, code, activity, cause, wording, "\n".join(lines))


def describe_growth(statuses: Sequence[_core.WorkerStatus], tasks: TaskReader) -> str:
    """Says which worker's memory keeps growing the most, and why that may be. Or else ""."""
    most = max(statuses, key=lambda status: (status.copied_bytes, status.grown_bytes), default=None)
    if not most or not most.grown_bytes:
        return ""
    cause = tasks.why_copied() if most.copied_bytes else _LEAK
    return (
        f"worker {statuses.index(most)}'s private memory keeps growing: by "
        f"{format_size(most.grown_bytes)} so far, to {format_size(most.private_bytes)}. {cause}"
    )


def growth_needs_a_warning(statuses: Sequence[_core.WorkerStatus]) -> bool:
    """A copy of the dataset is always waste. Other growth may be a cache that the user wants."""
    if any(status.copied_bytes for status in statuses):
        return True
    grown = sum(status.grown_bytes for status in statuses)
    room = memory.host_memory().headroom() if grown else None
    return room is not None and room.size < grown // 4


def _stock_wording(pid: int | None, code: int | None) -> str:
    """What stock says of this death, word for word, as people and job monitors search for it.

    Stock has one sentence from its SIGCHLD handler and one from its wait. Which of them a user
    sees depends on timing and on the start method, so both are given.
    """
    from_wait = f"DataLoader worker (pid(s) {pid}) exited unexpectedly"
    if not code or not hasattr(signal, "SIGCHLD"):
        return from_wait
    if code > 0:
        how = (
            f"exited unexpectedly with exit code {code}. Details are lost due to multiprocessing. "
            "Rerunning with num_workers=0 may give better error trace."
        )
    else:
        how = f"is killed by signal: {signal.strsignal(-code)}. "
    if code == -signal.SIGBUS:
        how += (
            "It is possible that dataloader's workers are out of shared memory. "
            "Please try to raise your shared memory limit."
        )
    return f"DataLoader worker (pid {pid}) {how}\n{from_wait}"


def describe_workers(busy: Sequence[RingProcess], tasks: TaskReader) -> str:
    """Each worker's task and stack."""
    for process in busy:
        process.handle.read_reports()
        process.handle.endpoint.probe()
    deadline = time.monotonic() + _PROBE_SECONDS
    return "\n".join(
        f"DataLoader {_name(process)} is busy {_activity(process.handle, tasks, ()).text}.\n"
        + (_await_stack(process, deadline) or _why_silent(process))
        for process in busy
    ) or ("No worker is busy. With pin_memory=True, the pin thread may be.")


def _name(process: RingProcess) -> str:
    return f"worker {process.handle.index} (pid {process.pid})"


def _activity(handle: WorkerHandle, tasks: TaskReader, spares: Sequence[Any]) -> Activity:
    status = handle.endpoint.status()
    if status.phase is _core.Phase.START_UP:
        return Activity(
            "during start-up (imports, unpickling the dataset, worker_init_fn or __iter__)"
        )
    if status.phase is _core.Phase.IDLE:
        return Activity("while idle, waiting for a task")
    doing, place = f"while {status.phase.name.lower()}", status.sample_place
    try:
        board_id = status.board_task - 1
        task = tasks.on_board(board_id) if board_id >= 0 else handle.endpoint.current_task()
        task = task[:2] if type(task) is tuple else task  # Without the keys of a seed.
        text, indices = f"{doing} {tasks.describe(task)}", tasks.indices(task) or []
    except Exception as error:
        return Activity(f"{doing} a task that cannot be read ({error!r})")
    loading = (
        [*indices, *spares][place - 1 : place] if place > 0 and indices else indices * (place < 0)
    )
    keys = list(map(index_key, loading))
    if place > 0 and keys:
        is_short = 1 < len(indices) <= _SHORT_TASK
        shown = repr(short_form(loading[0])) + tasks.describe_inner(loading[0])
        text = f"{text}, at index {shown}" if is_short else f"{doing} sample index {shown}"
    return Activity(text, task[0] if type(task) is tuple else None, place, keys)


def _oom_verdict(before: int | None, now: int | None) -> str:
    if before is None or now is None:
        return "The cgroup's OOM counter cannot be read here. SIGKILL most often means memory."
    if now > before:
        return (
            f"The cgroup's OOM counter rose from {before} to {now}: the job ran out of memory. "
            "Lower num_workers, prefetch_factor or the batch size, or raise the memory limit."
        )
    return "The cgroup's OOM counter did not rise, so another process probably sent the signal."


def _await_stack(process: RingProcess, deadline: float) -> str:
    text = process.handle.read_reports()
    while not text.endswith("\0") and process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.002)
        text += process.handle.read_reports()
    return _tidy(text.rstrip("\0").rpartition("\0")[2])


def _why_silent(process: RingProcess) -> str:
    stopped = process.pid is not None and processes.is_stopped(process.pid)
    return "  It gave no stack" + (": SIGSTOP or a debugger has stopped it." if stopped else ".")


def _tidy(dump: str) -> str:
    """faulthandler's text, without the frames inherited from the trainer or empty threads."""
    dump = re.sub(r'  File "[^\n]*_worker[/\\]main\.py", line \d+ in main\n(?:  .*\n)*', "", dump)
    dump = re.sub(r"(?m)^.*hread 0x.*\n(?:  <no Python frame>\n|(?!  ))", "", dump)
    # The second is how our own request for stacks looks on Windows.
    dump = re.sub(r"(?m)^(Extension modules: .*|Windows fatal .* 0xe0534d4c)", "", dump)
    return textwrap.indent(re.sub(r"\n{2,}", "\n", dump).strip(), "  ")
