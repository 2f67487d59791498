"""The shape of the tasks and results that a worker loop exchanges with its iterator."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shmloader._compat.lookup import need, unsupported
from shmloader._indices import describe_indices, list_of

ExceptionWrapper = need("torch._utils", "ExceptionWrapper")
EndOfIterable = need("torch.utils.data._utils", "worker._IterableDatasetStopIteration")
_TORCHS_LOOP = need("torch.utils.data._utils", "worker._worker_loop")
_ITERABLE = need("torch.utils.data", "dataloader._DatasetKind.Iterable")


def loop_arguments(loop: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A worker loop's arguments by name, in their order. Empty for a loop that we do not know."""
    # A wrapper of torch's loop may not name its parameters.
    for function in (loop, _TORCHS_LOOP):
        given = dict(zip(_parameters(function), args, strict=False)) | dict(kwargs)
        if type(given.get("dataset_kind")) is int and type(given.get("auto_collation")) is bool:
            return given
    return {}


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def check_worker_loop() -> None:
    for name in {"dataset_kind", "auto_collation"}.difference(_parameters(_TORCHS_LOOP)):
        raise unsupported(f"the worker loop's parameter {name}")


@dataclass(frozen=True)
class MessageShape:
    """torch sends (task_id, indices) and (task_id, batch). torchdata adds state to each."""

    with_state: bool
    is_stream: bool = False  # Whether the dataset is an IterableDataset.
    batched: bool = True  # False for batch_size=None.
    is_understood: bool = True  # If not, the two fields above are only defaults.

    @staticmethod
    def of(
        worker_loop: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> MessageShape:
        with_state = getattr(worker_loop, "__module__", "").startswith("torchdata.")
        if not (given := loop_arguments(worker_loop, args, kwargs)):
            return MessageShape(with_state, is_understood=False)
        return MessageShape(with_state, given["dataset_kind"] == _ITERABLE, given["auto_collation"])

    @staticmethod
    def task_id(item: Any) -> int | None:
        """None for a message that is no task or result, such as the start of an epoch."""
        numbered = type(item) is tuple and len(item) == 2 and type(item[0]) is int
        return item[0] if numbered else None

    def content(self, item: Any) -> Any:
        """The indices or the batch of an item with a task_id."""
        return item[1][0] if self.with_state else item[1]

    def with_content(self, item: Any, content: Any) -> Any:
        return item[0], (content, *item[1][1:]) if self.with_state else content

    def is_batch(self, item: Any) -> bool:
        return self.task_id(item) is not None and not isinstance(
            self.content(item), (ExceptionWrapper, EndOfIterable)
        )

    def describe_task(self, task: Any) -> str:
        if self.task_id(task) is None:
            return "the start of an epoch"
        if (indices := self.indices(task)) is None:
            return f"batch {task[0]} of an iterable dataset"
        return describe_indices(indices)

    def indices(self, task: Any) -> list[Any] | None:
        """Those of a task of a map-style dataset."""
        if self.task_id(task) is None or self.is_stream:
            return None
        content = self.content(task)
        return list_of(content, self.batched and hasattr(content, "__iter__"))

    def error_result(
        self, task_id: int, worker: int, error: Any, where: str = "", state: Any = None
    ) -> Any:
        """The result that has the iterator raise `error` in this batch's turn."""
        if isinstance(error, ExceptionWrapper):
            # The dataset raised an error whose class cannot be pickled, so send a base class. The
            # wrapper's text still names the real class.
            wrapper = error
            wrapper.exc_type = sendable_base(wrapper.exc_type)
        else:
            wrapper = ExceptionWrapper((type(error), error, error.__traceback__), where)
        return task_id, (wrapper, worker, state) if self.with_state else wrapper


def sendable_base(cls: type[BaseException]) -> Any:
    return next(filter(_picklable, cls.__mro__))


def _picklable(cls: type) -> bool:
    try:
        pickle.dumps(cls)
    except (pickle.PicklingError, AttributeError):
        return False
    return issubclass(cls, BaseException)
