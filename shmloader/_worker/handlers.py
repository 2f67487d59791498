"""Tells the trainer when one of the program's signal handlers runs in a worker.

A scheduler warns a whole job of its end with these signals, and the handler saves a checkpoint.
A worker has the model as it was when the worker started. Some programs rely on such a handler, so
it still runs.
"""

import functools
import signal
from typing import Any

from shmloader import _core

_WARNINGS = [number for number in signal.Signals if number.name in ("SIGUSR1", "SIGUSR2")]


def watch_handlers(endpoint: _core.WorkerEndpoint) -> None:
    for number in _WARNINGS:
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, functools.partial(_note_and_run, endpoint, handler))


def _note_and_run(endpoint: _core.WorkerEndpoint, handler: Any, number: int, frame: Any) -> Any:
    endpoint.note_handled(number)
    return handler(number, frame)
