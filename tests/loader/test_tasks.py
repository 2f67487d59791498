"""The task table, and that a result may come from any worker."""

import itertools

import pytest
from torch.utils.data import get_worker_info

from shmloader import make_loader
from shmloader._loader import queues
from shmloader._loader.tasks import TaskTable
from shmloader._pool import sending
from shmloader._pool.task import Task


def table_of(count, in_order):
    table = TaskTable(in_order)
    for number in range(count):
        table.add(Task(number, number % 2, None))
    for number in (3, 1):
        table.note_batch(number, f"batch {number}")
    return table


def ids(table):
    return [task.id for task in table.open_tasks()]


def test_in_order_a_delivery_passes_over_earlier_tasks():
    table = table_of(4, in_order=True)
    assert table.upcoming_batches() == ["batch 1", "batch 3"]
    assert table.deliver(1).batch is None
    assert (ids(table), table.upcoming_batches()) == ([2, 3], ["batch 3"])


def test_out_of_order_batches_come_as_they_arrived():
    table = table_of(4, in_order=False)
    assert table.upcoming_batches() == ["batch 3", "batch 1"]
    assert (table.deliver(3).id, ids(table)) == (3, [0, 1, 2])


def test_an_abandoned_epochs_tasks_stay_until_the_next_one_has_begun():
    table = table_of(4, in_order=True)
    table.drop_batches()
    table.add(Task(None, 0, "start"))
    table.note_batch(2, "late")
    assert (ids(table), table.upcoming_batches()) == ([0, 1, 2, 3, None], [])
    table.add(Task(0, 0, None))
    assert ids(table) == [0]


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"max_restarts": 1}], ids=str)
def test_a_task_may_be_answered_by_another_worker(options, monkeypatch):
    def send_to_the_first(endpoint, item):
        usual(endpoints.setdefault("only", endpoint), item)

    usual, endpoints = sending.send_task, {}
    for module in (sending, queues):
        monkeypatch.setattr(module, "send_task", send_to_the_first)
    loader = make_loader(
        range(12), None, num_workers=3, collate_fn=lambda n: (n, get_worker_info().id), **options
    )
    assert list(loader) == list(zip(range(12), itertools.repeat(0)))
