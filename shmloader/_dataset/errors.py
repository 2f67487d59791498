"""The error for a dataset that cannot be pickled."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shmloader._codec.encode_errors import find_culprit
from shmloader._dataset.skeleton import DatasetPickle
from shmloader._errors import SerializationError


def unpicklable(suspects: dict[str, Any], start_method: str, cause: Exception) -> Exception:
    """`suspects` are the user's objects, by name. An `except` for stock's error catches ours."""
    message = (
        f"cannot send {next(_culprits(suspects, cause), 'the dataset')} to a worker: "
        f"{type(cause).__name__}: {cause}. The start method is {start_method!r}, which pickles "
        "the dataset. Open such an object in the worker, on first use or in worker_init_fn, and "
        'leave it out of __getstate__. Or use multiprocessing_context="fork".'
    )
    members = {
        "__module__": "shmloader",
        "__init__": Exception.__init__,
        "__str__": lambda _: message,
        "__reduce__": lambda _: (SerializationError, (message,)),
    }
    with contextlib.suppress(TypeError):
        both: type[Exception] = type(
            "SerializationError", (SerializationError, type(cause)), members
        )
        return both(message)
    return SerializationError(message)


def _culprits(suspects: dict[str, Any], cause: Exception) -> Iterator[str]:
    for name, value in suspects.items():
        try:
            DatasetPickle(value)
        except Exception:
            yield find_culprit(name, value, cause, DatasetPickle)
