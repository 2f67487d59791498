"""Checks that this torch's iterator is as we expect, by making one whose workers do not exist.

Once a real iterator has our queues, it is too late to fall back to stock.
"""

import contextlib
import inspect
from multiprocessing.context import BaseContext
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from shmloader._compat.iterator import EARLY_NAMES, LATER_NAMES, WorkersIterator, check_names
from shmloader._compat.lookup import need, unsupported
from shmloader._compat.messages import MessageShape, check_worker_loop


class _Stop(Exception):
    pass


class _Part:
    """Stands for a queue, an event or a process. It keeps what is put on it."""

    def __init__(self, sent: list[Any]) -> None:
        self.put = sent.append

    def start(self) -> None:
        pass

    cancel_join_thread = start

    @property
    def pid(self) -> NoReturn:
        raise _Stop  # torch is about to install its SIGCHLD handler.


class _Context(BaseContext):
    def __init__(self) -> None:
        self.sent: list[Any] = []

    def Queue(self, *args: Any, **kwargs: Any) -> Any:
        return _Part(self.sent)

    Event = Process = Queue


def check_torch() -> None:
    """Raises if torch lacks something that the ring needs."""
    need("torch.utils.data._utils", "signal_handling._remove_worker_pids")
    check_worker_loop()
    context = _Context()
    loader, iterator = DataLoader.__new__(DataLoader), WorkersIterator.__new__(WorkersIterator)
    # Other libraries' wrappers, and the program's default device, are left out.
    with torch.device("cpu"):
        inspect.unwrap(DataLoader.__init__)(loader, [0], generator=torch.Generator())
        vars(loader).update(num_workers=1, prefetch_factor=1, pin_memory=False)
        loader.multiprocessing_context = context
        try:
            with contextlib.suppress(_Stop):
                inspect.unwrap(WorkersIterator.__init__)(iterator, loader)
            check_names(iterator, EARLY_NAMES)
            iterator._reset(loader, first_iter=True)
            check_names(iterator, LATER_NAMES)
        finally:
            iterator._shutdown_workers = lambda: None
    if [MessageShape.task_id(task) for task in context.sent[-1:]] != [0]:
        raise unsupported("tasks of the form (number, indices)")
