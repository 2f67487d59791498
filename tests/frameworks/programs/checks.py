"""What the programs share."""

import contextlib
import os
import signal
import threading
import warnings

import pytest
import torch
from support.data import Items, pattern

import shmloader

warnings.filterwarnings("ignore", "This DataLoader will create")


def run_checks(*checks):
    if os.environ.get("READ_ONLY_DEV_SHM"):
        assert not os.access("/dev/shm", os.W_OK)
    for check in checks:
        print(f"checking: {check.__name__}", flush=True)
        check()
    print("all checks passed", flush=True)


@contextlib.contextmanager
def installed():
    shmloader.install()
    try:
        yield
    finally:
        shmloader.uninstall()


def assert_carried(loader, batches, zero_copy=None):
    stats = shmloader.stats(loader)
    assert (stats.transport, stats.batches) == ("ring", batches), stats
    assert zero_copy in (None, stats.zero_copy), stats


class Regression(torch.utils.data.Dataset):
    """(features, target, index). Four samples are too large to be copied out of the segment."""

    FEATURES = 1 << 15

    def __len__(self):
        return 32

    def __getitem__(self, index):
        features = (pattern(index, 4 * self.FEATURES) % 251).float() / self.FEATURES / 251
        return features, torch.tensor([index / 32]), index

    def check(self, batch):
        """Assert that a collated batch is right, and return its indices."""
        features, targets, indices = batch
        for row, target, index in zip(features, targets, indices.tolist(), strict=True):
            assert torch.equal(row, self[index][0]) and torch.equal(target, self[index][1])
        return indices.tolist()


def _killed_at_9(index):
    if index == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return index


def _lock_at_9(index):
    return {"index": index, "extra": threading.Lock() if index == 9 else None}


def check_failures(make):
    """`make(dataset, **options)` gives a library's loader on the ring."""
    options = {"batch_size": 4, "num_workers": 2}

    with pytest.raises(shmloader.WorkerDiedError) as death:
        list(make(Items(_killed_at_9, 32), **options))
    death.match(r"worker 0 \(pid \d+\) was killed by SIGKILL while loading")
    death.match(r"sample indices \[8, 9, 10, 11\]")
    death.match("OOM counter")

    with pytest.raises(shmloader.SerializationError) as refusal:
        list(make(Items(_lock_at_9, 32), collate_fn=list, **options))
    refusal.match(r'cannot send batch\[1\]\["extra"\] \(a lock\)')
