"""Sends a task to the board, or to the ring of the worker that torch chose. This never blocks."""

from shmloader import _core
from shmloader._codec.pickler import reducers_are_usual
from shmloader._codec.tasks import encode_task, send_task
from shmloader._pool.pool import WorkerPool
from shmloader._pool.task import Task


def send(pool: WorkerPool, task: Task) -> None:
    task.is_on_board = pool.board is not None and _post(pool.board.native, task)
    if not task.is_on_board:
        send_task(pool.processes[task.given_to].handle.endpoint, task.to_send())


def _post(board: _core.TrainerBoard, task: Task) -> bool:
    """Returns False for the start of an epoch, and for a task that is too large."""
    if task.id is None:
        return False
    item = task.to_send()
    is_posted = board.post_plain(task.id, task.samples, item) if reducers_are_usual() else None
    return board.post(task.id, task.samples, encode_task(item)) if is_posted is None else is_posted
