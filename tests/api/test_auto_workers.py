"""num_workers="auto"."""

import multiprocessing
import os
import pickle
import time
import warnings

import pytest
from support.data import Items
from support.timings import recorded
from torch.utils.data import ChainDataset, DataLoader

from shmloader import make_loader
from shmloader._os.linux import cores
from shmloader._stats.host import Host
from shmloader._stats.summary import model_of
from shmloader._stats.workers import next_count

CORES = len(os.sched_getaffinity(0))


def sleeping(index):
    return time.sleep(0.01) or index


def counts(loader, epochs):
    for _ in range(epochs):
        # The step makes each epoch long enough to be judged.
        assert [time.sleep(0.003) or int(batch) for batch in loader] == list(range(len(loader)))
        yield loader.num_workers


def choose(monkeypatch, *choices):
    """Gives the rank one core, and these counts to choose. Returns the models that they go by."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(CORES))
    models = []
    monkeypatch.setattr(
        "shmloader._loader.auto_workers.next_count",
        lambda model: models.append(model) or choices[len(models) - 1],
    )
    return models


ONE_CORE = Host(cores=1, free_bytes=64 << 30)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("job", "host", "count"),
    [
        ({"workers": 1, "io": 0.01, "step": 0.002}, ONE_CORE, 8),
        ({"workers": 16, "io": 0.01, "step": 0.05}, ONE_CORE, 1),
        ({"workers": 8, "io": 0.01, "step": 0.002}, ONE_CORE, 8),
        ({"workers": 1, "cpu": 0.01}, Host(cores=4, free_bytes=64 << 30), 4),
        ({"workers": 1, "io": 0.01}, Host(cores=1, free_bytes=700 << 20), 4),
        ({"workers": 1, "io": 0.01}, Host(2, 64 << 30, reports_waits=False), 2),
    ],
    ids=["past the cores for I/O", "down for a slow step", "stays", "cpu", "memory", "gVisor"],
)
def test_the_count_for_given_timings(job, host, count, persistent):
    assert next_count(model_of(recorded(persistent=persistent, **job), host)) == count


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.needs("/proc")
def test_each_epoch_gets_the_count_that_the_last_one_alone_asks_for(persistent, monkeypatch):
    models = choose(monkeypatch, CORES + 1, CORES + 1, 1)
    loader = make_loader(Items(sleeping, 20), num_workers="auto", persistent_workers=persistent)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        used = list(counts(loader, 4))
    assert used == [1, CORES + 1, CORES + 1, 1] and type(used[0]) is int
    assert [(model.now.workers, model.batches) for model in models] == [(n, 20) for n in used[:3]]
    assert all(model.now.io > 0.005 and model.now.step >= 0.003 for model in models)
    assert len(multiprocessing.active_children()) == persistent


@pytest.mark.needs("/proc")
def test_a_frameworks_copy_adjusts_too_and_a_count_that_the_program_sets_stays(monkeypatch):
    choose(monkeypatch, 3, 4, 5)
    made = pickle.loads(
        pickle.dumps(make_loader(Items(sleeping, 20), 1, False, None, None, "Auto"))
    )
    context = made.multiprocessing_context
    copy = DataLoader(made.dataset, num_workers=made.num_workers, multiprocessing_context=context)
    assert list(counts(copy, 2)) == [1, 3]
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
