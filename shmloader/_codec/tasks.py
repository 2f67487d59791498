"""Sends a task to a worker."""

from typing import Any

from shmloader import _core
from shmloader._codec.encode import encode
from shmloader._codec.encode_errors import unsendable
from shmloader._codec.pickler import reducers_are_usual


def send_task(endpoint: _core.TrainerEndpoint, item: Any) -> None:
    """This never blocks. `item` may also be a notice, or the start of an epoch."""
    if not (reducers_are_usual() and endpoint.send_plain(item)):
        endpoint.send(encode_task(item))


def encode_task(item: Any) -> _core.BatchEncoder:
    try:
        return encode(item)
    except Exception as error:
        indices = item[1] if type(item) is tuple and len(item) >= 2 else item
        raise unsendable("indices", indices, error) from error
