"""num_workers="auto"."""

import multiprocessing
import os
import pickle
import time
import warnings

import pytest
from support.data import Items
from torch.utils.data import ChainDataset, DataLoader

from shmloader import make_loader
from shmloader._os.linux import cores

CORES = len(os.sched_getaffinity(0))


def sleeping(index):
    return time.sleep(0.01) or index


def counts(loader, epochs, step=0.0):
    for _ in range(epochs):
        assert [time.sleep(step) or int(batch) for batch in loader] == list(range(len(loader)))
        yield loader.num_workers


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.needs("/proc")
def test_it_goes_past_the_cores_for_io_and_comes_down_for_a_slow_step(persistent, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(CORES))  # One core for this rank.
    loader = make_loader(Items(sleeping, 120), num_workers="auto", persistent_workers=persistent)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        first, second = counts(loader, 2)
    assert (type(first), first) == (int, 1) and second > 2
    loader.dataset.length = 20
    assert list(counts(loader, 2, step=0.05))[-1] <= 2
    assert len(multiprocessing.active_children()) == loader.num_workers * persistent


@pytest.mark.needs("/proc")
def test_a_frameworks_copy_adjusts_too_and_a_count_that_the_program_sets_stays(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(CORES))
    made = pickle.loads(
        pickle.dumps(make_loader(Items(sleeping, 60), 1, False, None, None, "Auto"))
    )
    context = made.multiprocessing_context
    copy = DataLoader(made.dataset, num_workers=made.num_workers, multiprocessing_context=context)
    assert list(counts(copy, 2))[1] > 1
    copy.num_workers = 1
    assert list(counts(copy, 2)) == [1, 1]


def test_what_it_refuses():
    with pytest.raises(ValueError, match=r"map-style.*depends on the number of workers"):
        make_loader(ChainDataset([]), num_workers="auto")
    with pytest.raises(ValueError, match="a whole number or 'auto', but got 'many'"):
        make_loader([1], num_workers="many")


@pytest.mark.parametrize(
    ("member", "mount", "files"),
    [
        ("0::/job", "cgroup2 cgroup2 rw", {"job/cpu.max": "max 100000", "cpu.max": "50000 100000"}),
        (
            "3:cpu,cpuacct:/job",
            "cgroup cgroup rw,cpu,cpuacct",
            {
                "job/cpu.cfs_quota_us": "50000",
                "job/cpu.cfs_period_us": "100000",
                "cpu.cfs_quota_us": "-1",
                "cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_quota_is_shared_among_the_ranks(member, mount, files, tmp_path):
    files = {f"cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": member, "proc/self/mountinfo": f"1 1 0:1 / /cgroup rw - {mount}"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cores.usable(1, tmp_path), cores.usable(2, tmp_path)) == (0.5, 0.25)
