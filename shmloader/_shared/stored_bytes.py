"""Puts a large buffer in a pickle, in the form that is cheapest under the pickle's protocol.

Protocol 2, which is torch.save's, has no bytes. It would make a text of them, and keep that
text in two forms. It does write a long integer as its bytes, so we give it a list of those.
Checkpoints hold both forms, and every later release must load them.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any

_PIECE_BYTES = 1 << 20


def to_stored(data: memoryview, protocol: int) -> Any:
    if protocol == 2:
        return _Integers(data)
    return pickle.PickleBuffer(data) if protocol >= 5 else bytes(data)


def from_stored(stored: Any) -> memoryview:
    """Takes what the result of `to_stored` unpickles as."""
    if type(stored) is not list:
        return memoryview(stored)
    data = io.BytesIO()
    for size, number in zip(stored[::2], stored[1::2], strict=True):
        data.write(number.to_bytes(size, "little"))
    return data.getbuffer()


class _Integers:
    """Unpickles as a list that has the size of each piece, and then the piece as an integer."""

    def __init__(self, data: memoryview) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle keeps each tuple that it has written, but no integer. So the list is a flat one.
        return list, (), None, self._sizes_and_integers()

    def _sizes_and_integers(self) -> Iterator[int]:
        for start in range(0, len(self._data), _PIECE_BYTES):
            piece = self._data[start : start + _PIECE_BYTES]
            yield len(piece)
            yield int.from_bytes(piece, "little")
