"""Passes a segment in a pickle: to a process that is being started, or to a rank on this host."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from shmloader import _native
from shmloader._compat import mp
from shmloader._dataset.naming import is_found_by_name
from shmloader._errors import SegmentError
from shmloader._os import peers

if _native.IS_LOADED:
    from shmloader import _core


@contextlib.contextmanager
def received(*files: mp.Inherited) -> Iterator[list[int]]:
    """Gives the handles that a pickle brought, and closes them afterwards."""
    try:
        yield [file.fd for file in files]
    finally:
        for file in files:
            _core.close_handle(file.fd)


def dumps_for_a_rank(value: object) -> bytes:
    """Keep `value` until the rank has loaded the pickle."""
    file = io.BytesIO()
    _RankPickler(file, 5).dump(value)
    return file.getvalue()


class _RankPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is mp.Inherited:
            return _open, (peers.address_of(value.fd),)
        if isinstance(value, (type, FunctionType)) and not is_found_by_name(value):
            import cloudpickle

            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def _open(address: peers.Address) -> mp.Inherited:
    try:
        return mp.Inherited(peers.open_address(address))
    except OSError as error:
        raise SegmentError(f"cannot open another rank's memory: {error}") from None
