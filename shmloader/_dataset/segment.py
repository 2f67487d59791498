"""Gets a dataset to workers that do not fork.

The dataset is pickled for each worker without its leaves: its storages and its large arrays.
A leaf that the trainer keeps goes into shared memory, once for all workers. A leaf that
`__getstate__` or `__reduce__` made for one pickle goes by value, in that worker's spool.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shmloader._codec.tensor_parts import as_bytes
from shmloader._dataset.arrays import ArraySnapshots
from shmloader._dataset.earlier import Earlier
from shmloader._dataset.errors import unpicklable
from shmloader._dataset.files import Call
from shmloader._dataset.naming import Question
from shmloader._dataset.skeleton import DatasetPickle, SpooledDataset
from shmloader._dataset.storages import SharedStorages, storage_over
from shmloader._os import backing

# If every worker rewrites a shared array, its snapshot is one copy more than stock has. With so
# many workers and the trainer, that is under 15% more.
_WORKERS_TO_SHARE_ARRAYS = 6


class DatasetSegment:
    """The part of a dataset that one iterator's workers share. Keep it until they have ended."""

    def __init__(
        self,
        workers: int = 1,
        users_objects: Callable[[], dict[str, Any]] = dict,
        is_seeded: bool = False,
    ) -> None:
        self._workers, self.is_seeded = workers, is_seeded
        self.users_objects = users_objects  # To find the one that cannot be pickled.
        self._storages = SharedStorages()
        self._arrays = ArraySnapshots()
        self._bytes_of_globals: dict[StorageWeakRef, Any] = {}  # An array over each such storage.

    @property
    def refusal(self) -> str:
        """Why some leaf that was meant to be shared went by value, or ""."""
        return self._storages.refusal or self._arrays.refusal

    def workers_started(self) -> None:
        """Free what is needed only to start workers."""
        self._arrays.close()
        self._bytes_of_globals.clear()

    def refresh(self) -> None:
        """Call this as each later epoch of persistent workers starts."""
        self._storages.refresh()

    def share(self, pickled: DatasetPickle) -> dict[int, Any]:
        """Share the leaves that we can. Returns, by leaf number, what unpickles as each of them."""
        kept = pickled.leaves_kept_elsewhere()
        storages = {n: leaf for n, leaf in kept.items() if isinstance(leaf, torch.UntypedStorage)}
        arrays = {n: leaf for n, leaf in kept.items() if n not in storages}
        of_globals = [
            n for n, it in storages.items() if StorageWeakRef(it) in pickled.storages_of_globals
        ]
        shared = self._share_copy_on_write({n: storages.pop(n) for n in of_globals})
        found = self._storages.share(list(storages.values()), pickled.tensors)
        shared.update(zip(storages, found, strict=True))
        if snapshots := self._snapshots():
            shared.update(zip(arrays, snapshots.share(list(arrays.values())), strict=True))
        return {number: leaf for number, leaf in shared.items() if leaf is not None}

    def _share_copy_on_write(self, storages: dict[int, torch.UntypedStorage]) -> dict[int, Any]:
        if self._workers < 2 or not backing.COPIES_ON_WRITE:
            return {}
        arrays = [
            self._bytes_of_globals.setdefault(StorageWeakRef(it), np.from_dlpack(as_bytes(it)))
            for it in storages.values()
        ]
        snapshots = zip(storages, self._arrays.share(arrays), strict=True)
        return {number: Call(storage_over, it) for number, it in snapshots if it}

    def _snapshots(self) -> ArraySnapshots | None:
        if sys.platform == "win32":
            return ArraySnapshots(is_for_one_worker=True)  # A refusal shares nothing less.
        is_worth_it = self._workers >= _WORKERS_TO_SHARE_ARRAYS and backing.COPIES_ON_WRITE
        return self._arrays if is_worth_it else None


class WorkerArgs:
    """The worker loop and its arguments, on their way to a new worker, which calls `load()`.

    Under spawn and forkserver this is pickled as the worker starts, and at no other time.
    With `may_ask`, the worker first says which of the script's names it has: see ScriptCheck.
    `earlier` has, by id, the objects that the worker is to see as they once were.
    """

    def __init__(
        self,
        value: Any,
        segment: DatasetSegment,
        start_method: str,
        may_ask: bool = False,
        earlier: dict[int, Earlier] | None = None,
    ) -> None:
        self.question: Question | None = None  # What the last pickle asked its worker.
        self._may_ask, self._earlier = may_ask, earlier or {}
        self._value, self._start_method = value, start_method
        self._segment = segment
        self._open_files: object = None  # They must stay open until the worker has started.

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickled = DatasetPickle(self._value, self._earlier, self._segment.is_seeded)
        except Exception as error:
            raise unpicklable(self._segment.users_objects(), self._start_method, error) from error
        spool, self._open_files = pickled.write(self._segment.share(pickled))
        needed = pickled.untried_names
        self.question = Question.about(needed) if needed and self._may_ask else None
        return SpooledDataset, (spool, self.question)

    def load(self) -> Any:
        """A forked worker has the value already."""
        for each in self._earlier.values():
            each.apply()
        return self._value
