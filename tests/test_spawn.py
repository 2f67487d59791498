"""What a dataset looks like in a worker that did not fork."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.data import as_is, assert_same
from support.fresh import environment

from shmloader import make_loader


class Holder(torch.utils.data.Dataset):
    def __init__(self, context):
        self.live = torch.zeros(4).share_memory_()
        self.epoch = torch.tensor(0)
        self.counter = context.Value("i", 0)
        self.scratch = torch.zeros(1000)
        self.alias = self.scratch[10:]
        table = np.arange(40_000.0).reshape(200, 200)
        self.kinds = {
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "transposed": torch.rand(3, 4).t(),
            "empty": torch.zeros(0, 3),
            "parameter": torch.nn.Linear(2, 2).weight,
            "sparse": torch.eye(3).to_sparse(),
            "arrays": [table, table.T, table[::2], table.astype("U5"), np.arange(3)],
        }

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with self.counter.get_lock():
            self.counter.value += 1
        self.live[1] = 5
        self.scratch[10] += 1
        return float(self.live[0]), float(self.alias[0]), self.kinds, int(self.epoch)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_shared_tensors_stay_live_and_a_workers_other_writes_stay_its_own(method):
    dataset = Holder(multiprocessing.get_context(method))
    loader = make_loader(
        dataset,
        None,
        collate_fn=as_is,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context=method,
    )
    first = list(loader)
    assert [item[:2] for item in first] == [(0, 1), (0, 1), (0, 2), (0, 2)]
    assert_same(first[0][2], dataset.kinds)
    dataset.live[0] = 7
    dataset.epoch += 1
    assert [(item[0], item[3]) for item in loader] == [(7, 1)] * 4
    assert (dataset.live[1], dataset.counter.value, dataset.scratch[10]) == (5, 8, 0)


@pytest.mark.filterwarnings("ignore:Got pickle error")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_unpicklable_dataset_fails_at_once():
    with pytest.raises(Exception, match=r"(?i)can't (pickle|get) local object"):
        iter(make_loader([lambda: 1], num_workers=2, multiprocessing_context="spawn"))
    assert not multiprocessing.active_children()


def test_a_script_with_no_main_guard_and_a_large_dataset_does_not_hang(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import shmloader\n"
        "list(shmloader.make_loader(list(range(10**6)), 10**5, num_workers=1,"
        " multiprocessing_context='spawn'))\n"
    )
    done = subprocess.run(
        [sys.executable, script], env=environment(), capture_output=True, text=True, timeout=90
    )
    message = done.stderr.rpartition("WorkerDiedError")[2]
    assert "exited with code 1 during start-up" in message
    assert "__main__" in message
