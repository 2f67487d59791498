"""A worker's entry point. It sets the process up, then runs the loader's own worker loop."""

import contextlib
import faulthandler
import os
import threading
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import numpy.random  # noqa: F401  The worker loop imports it. A forked worker then has it already.

from shmloader import _core
from shmloader._codec.collate import collate_into
from shmloader._codec.ownership import owned_bytes
from shmloader._codec.sample_errors import NO_DEBUGGER
from shmloader._compat import worker_loop
from shmloader._compat.messages import MessageShape
from shmloader._dataset.segment import WorkerArgs
from shmloader._dataset.skeleton import SpooledDataset
from shmloader._os import signals
from shmloader._worker import after_fork, children
from shmloader._worker.config import Placeholder, WorkerConfig
from shmloader._worker.fetcher import Fetching
from shmloader._worker.handlers import watch_handlers
from shmloader._worker.pacing import Pacer
from shmloader._worker.queues import ResultQueue, TaskQueue
from shmloader._worker.samples import SampleLoader
from shmloader._worker.sharing import SharingQueue


class Recovers(Protocol):
    """Changes how a worker that can be replaced loads its samples and answers its tasks."""

    def sample_loader(
        self, endpoint: _core.WorkerEndpoint, config: WorkerConfig
    ) -> SampleLoader: ...

    def queue(self, tasks: TaskQueue, results: ResultQueue, is_stream: bool) -> object:
        """What stands in for both queues."""


def main(
    config: WorkerConfig,
    call: WorkerArgs | SpooledDataset,
    recovery: Recovers | None,
    leftovers: tuple[str, ...] = (),
) -> None:
    """`call.load()` gives the worker loop and its arguments.

    `leftovers` are the files to remove if the trainer is killed.
    """
    after_fork.repair(config)
    reports, native_reports = signals.open_reports(config.reports.fd)
    if question := call.question:
        os.write(reports, f"\x01{(answer := question.answer())}\x01".encode())
        if not question.is_met_by(answer):
            os._exit(0)
    endpoint = None
    try:
        # An allocator is hooked only after a batch was found to own some of its memory.
        endpoint = config.connect(owned_bytes if config.hooks else lambda leaves: 0)
        if config.claims:
            endpoint.keep_claims(config.claims.fd)
        _take_signals(endpoint, config.trainer_pid, reports)
        watch_handlers(endpoint)
        endpoint.watch(config.trainer_pid, signals.STACK_SIGNAL, native_reports, leftovers)
        worker_loop.ignore_parent_changes()
        children.allow_children()
        collate_to_send = collate_into(endpoint)

        loop, args, kwargs = call.load()
        shape = MessageShape.of(loop, args, kwargs)
        # A stream's fingerprint needs tensors.
        sends_at_once = worker_loop.loop_only_sends(loop) and not (recovery and shape.is_stream)
        tasks, results = _queues(
            endpoint, config, recovery, shape, collate_to_send if sends_at_once else None
        )
        args, kwargs = worker_loop.mark_its_fetchers(loop, args, kwargs)
        if seconds := config.options.sample_timeout:
            endpoint.limit_sample_time(seconds, signals.STACK_SIGNAL, native_reports)
        ours: dict[int, object] = {
            id(Placeholder.TASKS): tasks,
            id(Placeholder.RESULTS): results,
            id(Placeholder.DONE): SimpleNamespace(is_set=endpoint.stopped),
        }
        loop(
            *(ours.get(id(value), value) for value in args),
            **{name: ours.get(id(value), value) for name, value in kwargs.items()},
        )
        endpoint.flush()
        endpoint.sign_off()
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.write(reports, _last_words(error).encode(errors="replace")[-32768:])
        raise
    finally:
        if endpoint is None or not endpoint.may_exit():
            # The trainer learns of this failure from our exit, and a thread that the dataset
            # started could delay that exit for ever.
            deadline = threading.Timer(0.5, os._exit, (1,))
            deadline.daemon = True
            deadline.start()


def _last_words(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    # From Python 3.14, pdb ends the process where it used to raise BdbQuit.
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_pdbs = any(frame.f_globals.get("__name__") == "pdb" for frame in frames)
    return f"{text}Here, {NO_DEBUGGER}." if is_pdbs else text


def _queues(
    endpoint: _core.WorkerEndpoint,
    config: WorkerConfig,
    recovery: Recovers | None,
    shape: MessageShape,
    collate_to_send: Callable[[Any], Any] | None,
) -> tuple[object, object]:
    """The worker loop's two queues. This also installs the fetcher, whose errors they send."""
    index = config.index
    samples = (
        recovery.sample_loader(endpoint, config) if recovery else SampleLoader(endpoint, config)
    )
    fetching = Fetching(endpoint, index, samples, collate_to_send, config.options.watches_samples)
    fetching.install()
    pacer = Pacer(endpoint, config, samples.spent)
    tasks = (
        SharingQueue(endpoint, pacer, samples, config.board)
        if config.board
        else TaskQueue(endpoint, pacer, samples)
    )
    results = ResultQueue(fetching, shape, reports=recovery is not None)
    if recovery is None:
        return tasks, results
    both = recovery.queue(tasks, results, shape.is_stream)
    return both, both


def _take_signals(endpoint: _core.WorkerEndpoint, trainer_pid: int, reports: int) -> None:
    def set_handlers(torch_sets_handlers: Callable[[], None]) -> None:
        # torch's SIGTERM handler must never run, so block the signal until ours has replaced it.
        # faulthandler comes after torch's crash handlers, so that it runs first and calls them.
        signals.block(signals.JOB_SIGNALS)
        faulthandler.disable()
        torch_sets_handlers()
        faulthandler.enable(reports, all_threads=True)
        endpoint.leave_signals_to(trainer_pid)
        signals.unblock(signals.JOB_SIGNALS)

    set_handlers(lambda: None)
    worker_loop.wrap_signal_setup(set_handlers)
    signals.report_stacks_to(reports)
