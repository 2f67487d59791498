"""The exceptions that shmloader raises, and its warnings."""

import sys
import warnings
from typing import Any


def warn(message: str) -> None:
    """Give advice. Only a filter that names shmloader makes it an error, and -W error does not."""
    _warn(f"shmloader: {message}", overrides=("error",))


def announce(message: str) -> None:
    """As `warn`, for what the user must see even if the program ignores warnings wholesale."""
    _warn(f"shmloader: {message}", overrides=("error", "ignore"))


def _warn(text: str, overrides: tuple[str, ...]) -> None:
    if _general_action(text) in overrides:
        print(text, file=sys.stderr, flush=True)
    else:
        warnings.warn(text, RuntimeWarning, stacklevel=3)


def _general_action(text: str) -> str | None:
    """What the warning filters do with this text, unless the filter that decides is about us."""
    for action, pattern, category, module, _ in warnings.filters:
        if (
            issubclass(RuntimeWarning, category)
            and not module
            and (not pattern or pattern.match(text))
        ):
            return None if pattern and "shmloader" in pattern.pattern else action
    return None


class ShmLoaderError(RuntimeError):
    """The base of every error that shmloader raises."""

    __module__ = "shmloader"


class SegmentError(ShmLoaderError):
    """The host cannot give the shared memory that was asked for, or a segment is corrupt."""

    __module__ = "shmloader"


class SerializationError(ShmLoaderError):
    """A batch, or its indices, cannot cross between processes. Later batches still arrive."""

    __module__ = "shmloader"


class WorkerDiedError(ShmLoaderError):
    """A worker process ended without having been told to.

    `worker` is its number. `exitcode` is as for a multiprocessing Process, so -11 means SIGSEGV.
    `index` is that of the sample which it was loading. Each is None if it is not known.
    """

    __module__ = "shmloader"
    worker: int | None = None
    exitcode: int | None = None
    index: Any = None
