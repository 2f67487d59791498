import time

import torch
from support.data import KiB, assert_same
from support.faults import Faults

from portable.jobs import SPAWN
from shmloader import make_loader, stats


class Slow:
    def __init__(self, faults, seconds):
        self.faults, self.seconds = faults, seconds

    def __len__(self):
        return 48

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.faults.at(index), torch.rand(64 * KiB)


def test_workers_share_samples_and_one_of_them_is_replaced(tmp_path):
    expected = make_loader(Slow(Faults(tmp_path), 0), 16, shuffle=True, seed=0)
    dataset = Slow(Faults(tmp_path, {7: [None, None, "exit"]}), 0.02)
    options = {"num_workers": 2, "persistent_workers": True, "max_restarts": 1, **SPAWN}
    loader = make_loader(dataset, 16, shuffle=True, seed=0, **options)
    for _ in range(3):
        assert_same(list(loader), list(expected))
    assert stats(loader).restarts == 1
    assert loader._shmloader_counters.read().record.totals["shares"] > 0
