"""SHMLOADER_TRANSPORT and SHMLOADER_HOOKS."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.data import MiB, Patterns
from support.fresh import Fresh, environment, run_fresh
from torch.utils.data import DataLoader

import shmloader
from shmloader import RingContext, make_loader
from shmloader._cli.main import main

DATASET = Patterns(8)


@pytest.fixture(autouse=True)
def uninstall():
    yield
    shmloader.uninstall()


def installed(**options):
    shmloader.install()
    return DataLoader(DATASET, 4, **options)


LOADERS = {
    "make_loader": lambda **options: make_loader(DATASET, 4, transport="ring", **options),
    "RingContext": lambda **options: DataLoader(
        DATASET, 4, multiprocessing_context=RingContext(), **options
    ),
    "install": installed,
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("way", LOADERS)
def test_stock_turns_the_ring_off(way, persistent, monkeypatch):
    monkeypatch.setenv("SHMLOADER_TRANSPORT", " Stock")
    loader = LOADERS[way](num_workers=2, persistent_workers=persistent)
    batches = list(loader)
    DATASET.check_epoch(batches)
    assert all(rows.is_shared() for rows, _ in batches)
    assert shmloader.stats(loader).transport == "stock"
    assert "SHMLOADER_TRANSPORT" in shmloader.stats(loader).verdict


def test_stock_keeps_the_start_method_and_a_later_num_workers(monkeypatch):
    monkeypatch.setenv("SHMLOADER_TRANSPORT", "stock")
    shmloader.install("spawn")
    assert type(iter(DataLoader(DATASET, num_workers=1))._workers[0]).__name__ == "SpawnProcess"
    loader = make_loader(DATASET, 4)
    loader.num_workers = 1
    assert [rows.is_shared() for rows, _ in loader] == [True, True]


def test_stock_reaches_a_job_under_run():
    code = "import torch; print(next(iter(torch.utils.data.DataLoader([1], num_workers=1))).is_shared())"  # noqa: E501
    command = [sys.executable, "-m", "shmloader", "run", sys.executable, "-c", code]
    env = environment(SHMLOADER_TRANSPORT="stock")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


WITHOUT_A_NAME = """
import torch, shmloader
del torch._C._len_torch_dispatch_stack
shmloader.install("fork")
for make in (shmloader.make_loader, torch.utils.data.DataLoader):
    loader = make(range(4), num_workers=1, multiprocessing_context="fork")
    print(len(list(loader)), shmloader.stats(loader).transport)
"""


def test_stock_works_with_a_torch_that_the_ring_does_not():
    def run(**env):
        command = [sys.executable, "-c", WITHOUT_A_NAME]
        return subprocess.run(command, env=environment(**env), capture_output=True, text=True)

    assert "or set SHMLOADER_TRANSPORT=stock" in run().stderr
    assert run(SHMLOADER_TRANSPORT="stock").stdout == "4 stock\n" * 2


def test_bench_does_not_compare_stock_with_itself(monkeypatch, capsys):
    monkeypatch.setenv("SHMLOADER_TRANSPORT", "stock")
    assert main(["bench"]) == 2
    assert "unset SHMLOADER_TRANSPORT" in capsys.readouterr().err


def test_an_empty_value_is_no_value(monkeypatch):
    monkeypatch.setenv("SHMLOADER_TRANSPORT", "")
    monkeypatch.setenv("SHMLOADER_HOOKS", "")
    assert not next(iter(make_loader(DATASET, num_workers=1)))[0].is_shared()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("SHMLOADER_TRANSPORT", value) for value in ("stok", "0", "ring")),
        *(("SHMLOADER_HOOKS", value) for value in ("off", "stock", "1")),
    ],
)
def test_any_other_value_is_an_error(name, value, monkeypatch, capsys):
    made_earlier = make_loader(DATASET, num_workers=1)
    monkeypatch.setenv(name, value)
    uses = [RingContext, shmloader.install, made_earlier.__iter__, lambda: make_loader(DATASET)]
    for use in uses:
        with pytest.raises(ValueError, match=f"{name} must be '.*', or unset .* got '{value}'"):
            use()
    with pytest.raises(SystemExit, match="2"):
        main(["run", "true"])
    assert f"{name} must be" in capsys.readouterr().err


def new_tensor(_):
    return torch.ones(MiB)


def new_array(_):
    return np.ones(MiB)


def effects_of_hooks(method):
    def loader(collate):
        return make_loader(range(4), num_workers=1, collate_fn=collate, **options)

    options = {"multiprocessing_context": method}
    loaders = [loader(new_tensor), loader(new_array)]
    assert all(batch.sum() == MiB for each in loaders for batch in each)
    return tuple(shmloader.stats(each).zero_copy for each in loaders)


@pytest.mark.parametrize(("value", "effects"), [("", (3, 3)), ("0", (0, 0))])
@pytest.mark.needs("allocator hooks")
def test_hooks_0_leaves_the_allocators_alone(value, effects):
    assert run_fresh(effects_of_hooks, "fork", env={"SHMLOADER_HOOKS": value}) == effects


def ask_for_recovery_twice():
    for _ in range(2):
        list(make_loader([1], num_workers=1, max_restarts=1, sample_timeout=5))


def test_the_stock_switch_says_once_that_it_drops_recovery():
    with Fresh(ask_for_recovery_twice, env={"SHMLOADER_TRANSPORT": "stock"}) as job:
        job.result()
        assert job.output.count("=stock turns off max_restarts and sample_timeout") == 1
