"""Gets a dataset to workers that do not fork.

The dataset is pickled for each worker without its leaves: its storages and its large arrays.
A leaf that the trainer keeps goes into shared memory, once for all workers. A leaf that
`__getstate__` or `__reduce__` made for one pickle goes by value, in that worker's spool.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from shmloader._dataset.arrays import ArraySnapshots
from shmloader._dataset.errors import unpicklable
from shmloader._dataset.naming import Question
from shmloader._dataset.skeleton import DatasetPickle, SpooledDataset
from shmloader._dataset.storages import SharedStorages
from shmloader._os import backing

# If every worker rewrites a shared array, its snapshot is one copy more than stock has. With so
# many workers and the trainer, that is under 15% more.
_WORKERS_TO_SHARE_ARRAYS = 6


class DatasetSegment:
    """The part of a dataset that one iterator's workers share. Keep it until they have ended."""

    def __init__(
        self, workers: int = 1, users_objects: Callable[[], dict[str, Any]] = dict
    ) -> None:
        self._workers = workers
        self.users_objects = users_objects  # To find the one that cannot be pickled.
        self._storages = SharedStorages()
        self._arrays = ArraySnapshots()

    @property
    def refusal(self) -> str:
        """Why some leaf that was meant to be shared went by value, or ""."""
        return self._storages.refusal or self._arrays.refusal

    def workers_started(self) -> None:
        """Free what is needed only to start workers."""
        self._arrays.close()

    def refresh(self) -> None:
        """Call this as each later epoch of persistent workers starts."""
        self._storages.refresh()

    def share(self, pickled: DatasetPickle) -> dict[int, Any]:
        """Share the leaves that we can. Returns, by leaf number, what unpickles as each of them."""
        kept = pickled.leaves_kept_elsewhere()
        storages = {n: leaf for n, leaf in kept.items() if isinstance(leaf, torch.UntypedStorage)}
        found = self._storages.share(list(storages.values()), pickled.tensors)
        shared = dict(zip(storages, found, strict=True))
        arrays = {n: leaf for n, leaf in kept.items() if n not in storages}
        if snapshots := self._snapshots():
            shared.update(zip(arrays, snapshots.share(list(arrays.values())), strict=True))
        return {number: leaf for number, leaf in shared.items() if leaf is not None}

    def _snapshots(self) -> ArraySnapshots | None:
        if sys.platform == "win32":
            return ArraySnapshots(is_for_one_worker=True)  # A refusal shares nothing less.
        is_worth_it = self._workers >= _WORKERS_TO_SHARE_ARRAYS and backing.COPIES_ON_WRITE
        return self._arrays if is_worth_it else None


class WorkerArgs:
    """The worker loop and its arguments, on their way to a new worker, which calls `load()`.

    Under spawn and forkserver this is pickled as the worker starts, and at no other time.
    With `may_ask`, the worker first says which of the script's names it has: see ScriptCheck.
    """

    def __init__(
        self, value: Any, segment: DatasetSegment, start_method: str, may_ask: bool = False
    ) -> None:
        self.question: Question | None = None  # What the last pickle asked its worker.
        self._may_ask = may_ask
        self._value, self._start_method = value, start_method
        self._segment = segment
        self._open_files: object = None  # They must stay open until the worker has started.

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickled = DatasetPickle(self._value)
        except Exception as error:
            raise unpicklable(self._segment.users_objects(), self._start_method, error) from error
        spool, self._open_files = pickled.write(self._segment.share(pickled))
        needed = pickled.untried_names
        self.question = Question.about(needed) if needed and self._may_ask else None
        return SpooledDataset, (spool, self.question)

    def load(self) -> Any:
        """A forked worker has the value already."""
        return self._value
