"""The table of what an iterator has asked of its workers, and has not yet delivered."""

from typing import Any

from shmloader._pool.task import Task


class TaskTable:
    """Only the thread that iterates changes it. Any thread may call `open_tasks`."""

    def __init__(self, in_order: bool) -> None:
        self._in_order = in_order
        self._tasks: dict[int, Task] = {}  # By id, which rises.
        self._starts: list[Task] = []  # Of the next epoch. Persistent workers answer those too.
        self._arrived: dict[int, Task] = {}  # Those that hold a batch, in the order of arrival.
        # With a seed, the keys and the number of samples of the task that torch is about to put.
        self.next_keys: tuple[tuple[Any, ...], int] = (), 0

    def add(self, task: Task) -> None:
        if task.id is None:
            self._starts.append(task)
            return
        if self._starts:
            # Ids begin again. Every worker has answered its start, and so all before that.
            self._tasks, self._starts = {}, []
        task.keys, task.samples = self.next_keys
        self._tasks[task.id] = task

    def open_tasks(self) -> list[Task]:
        return [*self._tasks.values(), *self._starts]

    def note_batch(self, task_id: int, batch: Any) -> None:
        if not self._starts and (task := self._tasks.get(task_id)):
            task.batch, self._arrived[task_id] = batch, task

    def upcoming_batches(self) -> list[Any]:
        """Those that have arrived, in the order in which they will be delivered."""
        ids = sorted(self._arrived) if self._in_order else self._arrived
        return [self._arrived[task_id].batch for task_id in ids]

    def deliver(self, task_id: int) -> Task | None:
        """Take a task out. If batches come in order, any before it have been passed over."""
        while self._in_order and (first := next(iter(self._tasks), task_id)) < task_id:
            self._remove(first)
        return self._remove(task_id)

    def drop_batches(self) -> None:
        while self._arrived:
            self._arrived.popitem()[1].batch = None

    def _remove(self, task_id: int) -> Task | None:
        self._arrived.pop(task_id, None)
        if task := self._tasks.pop(task_id, None):
            task.batch = None
        return task
