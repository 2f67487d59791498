"""Ends the iterators that Ctrl-C has left behind.

Our workers survive Ctrl-C, so that an interrupted iterator can be resumed. In a notebook, old
tracebacks then keep each such iterator alive, with its workers and their memory. So a new iterator
first ends those that were interrupted and have not been used since.
"""

from __future__ import annotations

import signal
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from shmloader._compat.iterator import LoaderIterator
from shmloader._errors import ShmLoaderError
from shmloader._os import processes
from shmloader._start.process import RingProcess

# Reading the workers' counters for every batch would slow the smallest batches down.
_NOTE_SECONDS = 0.002

# A plain set, because a WeakSet cannot be copied while another thread adds to it.
_watches: set[weakref.ref[InterruptWatch]] = set()
processes.after_fork_in_child(_watches.clear)


class InterruptWatch:
    """Knows whether Ctrl-C came after one iterator's last use. The iterator owns it."""

    def __init__(
        self, iterator: LoaderIterator, workers: Sequence[RingProcess], end: Callable[[], None]
    ) -> None:
        self._iterator = iterator
        self._end = weakref.WeakMethod(end)  # The driver's, which owns us.
        self._workers = workers
        self._constructing_thread: int | None = threading.get_ident()
        self.is_in_next = False
        self.was_interrupted_in_next = False
        self._ended = False
        self._newest = True  # Whether its loader has made no later iterator.
        self._signals_seen = 0
        self._prompt_interrupt_seen = _interrupt_at_the_prompt()
        self._next_note = 0.0
        for reference in _watches.copy():
            if older := reference():
                older._end_if_left_behind(iterator.loader)
        _watches.add(weakref.ref(self, _watches.discard))

    def begin_epoch(self) -> None:
        self._constructing_thread = None
        self.was_interrupted_in_next = False
        self._note_interrupts()

    def enter_next(self) -> None:
        """The caller resets `is_in_next`, and sets `was_interrupted_in_next`."""
        if self._ended:
            raise ShmLoaderError(
                "this iterator's workers were ended to free their memory: Ctrl-C interrupted it, "
                "and another iterator was started before it was resumed. Call iter(loader) again."
            )
        self.is_in_next, self.was_interrupted_in_next = True, False
        if monotonic() >= self._next_note:
            self._note_interrupts()

    def _note_interrupts(self) -> None:
        self._signals_seen = self._signals()
        self._prompt_interrupt_seen = _interrupt_at_the_prompt()
        self._next_note = monotonic() + _NOTE_SECONDS

    def _signals(self) -> int:
        return max((p.handle.endpoint.status().interrupts for p in self._workers), default=0)

    def _end_if_left_behind(self, loader: Any) -> None:
        same_loader = self._iterator.loader is loader
        if self._is_left_behind(same_loader) and any(p.is_alive() for p in self._workers):
            self._ended = True
            if end := self._end():
                end()
        if same_loader:
            self._newest = False

    def _is_left_behind(self, same_loader: bool) -> bool:
        if self._ended:
            return True  # Another Ctrl-C may have interrupted `end`, so call it again.
        if self._constructing_thread is not None:
            # The construction has not finished. Either an exception broke out of it, or this thread
            # is still inside it, as happens when a sampler runs a loader of its own.
            same_thread = self._constructing_thread == threading.get_ident()
            return same_thread and not self._iterator.is_being_constructed_here()
        if self.is_in_next or self._iterator.is_kept_by_loader():
            return False
        # A program with a handler of its own may carry on through the signal.
        raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        signals = self._signals() - self._signals_seen if raises else 0
        if not same_loader:
            # A notebook cell may make a new loader each time it runs. But a program may also run
            # validation after one Ctrl-C and then resume training, so wait for a second Ctrl-C.
            return signals > 1
        # If only the trainer was signalled, outside next(), the shell's last error is our one clue.
        at_prompt = _interrupt_at_the_prompt() not in (None, self._prompt_interrupt_seen)
        return self.was_interrupted_in_next or signals > 0 or (self._newest and at_prompt)


def _interrupt_at_the_prompt() -> int | None:
    """The id of the last error that an interactive shell showed, if that was a Ctrl-C.

    Keeping the exception itself would keep its traceback alive.
    """
    error = vars(sys).get("last_value")
    return id(error) if isinstance(error, KeyboardInterrupt) else None
