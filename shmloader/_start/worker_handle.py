"""The trainer's hold on one worker: the endpoint of its segment, and the pipe for its reports.

An endpoint ignores every command once it is closed, and in a forked child. So a child that
inherits an iterator, and finalises it, has no effect on the workers.
"""

import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Protocol

from shmloader import _core
from shmloader._errors import announce

_ANSWER = re.compile(r"\x01([01]*)\x01")
_signals_warned_of = {0}


class CountsBatches(Protocol):
    def open(self, endpoint: _core.TrainerEndpoint) -> None: ...

    def note_sizes(self) -> None: ...

    def close(self, endpoint: _core.TrainerEndpoint) -> None: ...


class WorkerHandle:
    """`keep` is anything that must stay alive while the worker runs."""

    def __init__(
        self,
        index: int,
        endpoint: _core.TrainerEndpoint,
        counters: Sequence[CountsBatches],
        keep: object,
    ) -> None:
        self.index = index
        self.endpoint = endpoint
        self.may_exit = False  # Until this is True, the worker's exit is a death.
        self.is_vacant = False  # Whether it has died with no task, and so has no successor yet.
        self.is_stopped = self.is_terminated = False
        self._counters = counters
        self._keep = keep
        self.answer: str | None = None
        self._unread = ""
        self.files_to_pass: list[object] = []  # These must stay open until the worker has started.
        # The worker writes stacks here, also from a signal handler, so the pipe never blocks. It is
        # a native object because a KeyboardInterrupt just after os.pipe() would leak both ends.
        self.reports: _core.Pipe | None = _core.Pipe()
        for each in counters:
            each.open(endpoint)

    def note_start(self) -> None:
        """Close the descriptors that were open only to be passed to the worker."""
        self.files_to_pass.clear()
        self.endpoint.note_start()
        if self.reports:
            self.reports.close_write_end()

    def finish(self) -> None:
        """Tell the worker that no more tasks will come."""
        self.may_exit = True
        self.endpoint.command(_core.Command.FINISH)

    def stop(self) -> None:
        """Tell the worker that nobody will read its results."""
        self.may_exit = True
        self.is_stopped = True
        self.endpoint.command(_core.Command.STOP)

    def warn_of_handlers(self) -> None:
        if (number := self.endpoint.status().handled_signal) not in _signals_warned_of:
            _signals_warned_of.add(number)
            name = signal.Signals(number).name
            announce(
                f"your handler for {name} has also run in worker {self.index}, where the model is "
                "as it was when that worker started. A checkpoint saved there may have overwritten "
                "a newer one. Have the handler only set a flag, or return at once if "
                "torch.utils.data.get_worker_info() is not None. To silence this warning, call "
                f"signal.signal(signal.{name}, ...) in worker_init_fn."
            )

    def expect_sigterm(self) -> None:
        """Have the next SIGTERM end the worker, even if the trainer has a handler for it."""
        self.is_terminated = True
        self.endpoint.command(_core.Command.TERMINATE)

    def read_reports(self) -> str:
        """What the worker has written since the last call."""
        pipe = self.reports
        text, self._unread = (
            self._unread + (pipe.read().decode(errors="replace") if pipe else ""),
            "",
        )
        if found := _ANSWER.search(text):
            self.answer = found[1]
        return _ANSWER.sub("", text)

    def read_answer(self) -> str | None:
        """The worker's answer about the script's names, if it has come."""
        self._unread = self.read_reports()
        return self.answer

    def close(self, after_death: bool = False) -> None:
        """Free everything but the memory of batches that are still held."""
        self.may_exit = True
        # This comes first: a closed endpoint no longer says which arena it shared.
        for each in self._counters:
            each.note_sizes()
        self.endpoint.command(_core.Command.TERMINATE)  # It cannot be told so later.
        if after_death:
            self.endpoint.close_after_death()
        self.endpoint.close()
        self.files_to_pass.clear()
        self.reports = self._keep = None
        for each in self._counters:
            each.close(self.endpoint)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "reports") and not is_finalizing():
            self.close()
