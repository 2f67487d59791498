"""The warning for a worker whose memory keeps growing."""

import os
import random
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from support import hosts
from support.data import Items, MiB
from support.fresh import run_fresh
from torch.utils.data import ConcatDataset, Dataset, Subset

from shmloader import SharedList, WorkerDiedError, make_loader
from shmloader._dataset.size import why_copied


class Annotated(Dataset):
    def __init__(self, container, count=60_000):
        self.pixels = np.zeros(200 * MiB, np.uint8)
        self.names = ["cat", "dog"]
        self.records = container(
            {"id": n, "points": [n + 0.5 + k for k in range(60)]} for n in range(count)
        )

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        if index % 500 == 0:
            time.sleep(0.01)
        return max(self.records[index]["points"])


def warnings_of(loader, epochs=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for _ in range(epochs):
            for _ in loader:
                pass
    return [str(it.message) for it in caught if it.category is RuntimeWarning]


def read_annotations(container):
    return warnings_of(make_loader(Annotated(container), 500, num_workers=1), epochs=2)


@pytest.mark.needs("/proc")
def test_a_list_that_is_being_copied_is_named_once():
    [message] = run_fresh(read_annotations, list)
    assert "worker 0's private memory keeps growing: by " in message
    assert "Its largest attribute is dataset.records, with about 1" in message
    assert "shmloader.SharedList" in message


@pytest.mark.needs("/proc")
def test_a_shared_list_is_the_cure():
    assert run_fresh(read_annotations, SharedList) == []


def read_a_large_shared_list():
    rows = SharedList(bytes(MiB) for _ in range(150))
    return warnings_of(
        make_loader(Items(lambda n: time.sleep(0.005) or len(rows[n]), 150), num_workers=1)
    )


def test_reading_shared_memory_is_not_growth():
    assert read_a_large_shared_list() == []


def test_reading_a_file_that_was_just_written_is_not_growth(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(150 * MiB))
    rows = np.memmap(tmp_path / "rows", np.uint8, "r", shape=(150, MiB))
    dataset = Items(lambda n: time.sleep(0.005) or rows[n].max(), 150)
    assert warnings_of(make_loader(dataset, num_workers=1)) == []


def leaking(until):
    kept = []

    def leak(index):
        kept.append(np.ones(2 * MiB, np.uint8))
        time.sleep(0.01)
        return index if index < until else os.kill(os.getpid(), signal.SIGKILL)

    return make_loader(Items(leak, 120), num_workers=1)


def warnings_of_a_leak():
    return warnings_of(leaking(until=120))


@pytest.mark.needs("/proc")
def test_a_cache_is_reported_only_near_the_memory_limit(tmp_path):
    assert warnings_of_a_leak() == []
    wrapper = hosts.with_memory_limit(tmp_path, 1000 * MiB, 930 * MiB)
    [message] = run_fresh(warnings_of_a_leak, wrapper=wrapper)
    assert "keeps growing" in message and "likely cause is a leak" in message


@pytest.mark.needs("/proc")
def test_a_kill_is_reported_with_the_growth_before_it():
    with pytest.raises(WorkerDiedError, match=r"(?s)SIGKILL.*keeps growing: by .* leak"):
        list(leaking(until=110))


def test_one_large_load_and_large_temporaries_are_not_growth():
    kept = []

    def load(index):
        if index == 10:
            kept.append(np.ones(150 * MiB, np.uint8))
        time.sleep(0.005)
        return sum(torch.ones(random.randrange(index * 50_000 + 1) + 1)[0] for _ in range(4))

    assert warnings_of(make_loader(Items(load, 120), num_workers=1)) == []


def test_the_path_leads_through_wrappers():
    dataset = Subset(ConcatDataset([Annotated(list, 10), Annotated(list, 5000)]), [0])
    assert "is dataset.dataset.datasets[1].records, with" in why_copied(dataset)
