"""shmloader bench: what it compares and what it says, but not how fast anything is."""

import dataclasses
import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from support.data import Items, Patterns
from support.fresh import environment
from torch.utils.data import DataLoader

import shmloader
from shmloader._cli.bench.consumer import checksum
from shmloader._cli.bench.custom import _verdict
from shmloader._cli.bench.workloads import WORKLOADS
from shmloader._cli.main import main

TINY = ("--batches", "2", "--rounds", "1", "--workers", "1")


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs the command in this process, which has torch already. `source` is what to measure."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("shmloader._cli.bench.command._logged", set())

    def bench(*arguments, source=None, status=0):
        if source is not None:
            monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(make=lambda: source))
            arguments = ("mine:make", *arguments)
        try:
            got = main(["bench", *arguments])
        except SystemExit as refusal:
            got = refusal.code
        captured = capsys.readouterr()
        assert got == status, captured.out + captured.err
        if multiprocessing.active_children():
            gc.collect()  # An error from a worker leaves its iterator in a cycle.
        assert not multiprocessing.active_children()
        return json.loads(captured.out)["results"] if "--json" in arguments else captured

    return bench


def on_ring():
    return "Ring" in multiprocessing.current_process().name


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_standard_workload_matches_stock(bench, monkeypatch, name):
    monkeypatch.setitem(WORKLOADS, name, dataclasses.replace(WORKLOADS[name], batch_size=2))
    rows = bench("--workloads", name, "--json", *TINY)
    assert [(row["persistent_workers"], row["batches"]) for row in rows] == [
        (True, 2),
        (False, 2),
        (False, 4),
    ]
    assert list(rows[0]["contenders"]) == ["stock", "ring", "no workers"]
    for row in rows:
        assert (row["workload"], row["workers"], row["values_match"]) == (name, 1, True)
        stock, ring = (row["contenders"][who]["ms_per_batch"] for who in ("stock", "ring"))
        assert row["speedup"] == stock / ring


@pytest.mark.parametrize(
    "source",
    [None, Items(int, 64), DataLoader(range(9), num_workers=2, timeout=9, persistent_workers=True)],
)
def test_no_workers(bench, source):
    workload = ("--workloads", "tabular") * (source is None)
    alone, other, *_ = bench(*workload, *TINY, "--workers", "0,1", "--json", source=source)
    assert (alone["workers"], alone["persistent_workers"], other["workers"]) == (0, False, 1)
    assert alone["values_match"] and alone["speedup"] > 0
    assert source is None or "no transport" in alone["verdict"]


def test_the_table(bench):
    out, err = bench("--workloads", "tabular", *TINY)
    assert f"torch {torch.__version__}" in out.splitlines()[0]
    assert "persistent_workers=True" in out and "persistent_workers=False" in out
    assert len(re.findall(r"(?m)^tabular +1 +\d .*\dx .*match$", out)) == 3
    assert "tabular" in err


def test_json_is_all_of_stdout_even_if_the_dataset_prints(tmp_path):
    (tmp_path / "mydata.py").write_text(
        "import os\n"
        "print('importing')\n"
        "class Noisy:\n"
        "    def __len__(self): return 64\n"
        "    def __getitem__(self, index):\n"
        "        print('loading')\n"
        "        os.write(1, b'from a C library')\n"
        "        return index\n"
    )
    command = [sys.executable, "-m", "shmloader", "bench", "mydata:Noisy", "--json", *TINY]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["host"]["torch"] == torch.__version__
    assert report["results"][0]["values_match"] is True
    assert "from a C library" in done.stderr


def test_a_file_as_the_target(bench, tmp_path):
    (tmp_path / "data_in_a_file.py").write_text("def make(): return list(range(64))")
    (row,) = bench(f"{tmp_path}/data_in_a_file.py:make", "--json", *TINY)
    assert (row["batches"], row["values_match"]) == (2, True)


def test_a_dataset_at_each_number_of_workers(bench, tmp_path):
    def note_workers(index):
        (tmp_path / f"{torch.utils.data.get_worker_info().num_workers} {on_ring()}").touch()
        return index

    options = ("--workers", "1,3", "--batch-size", "4", "--rounds", "2", "--json")
    rows = bench(*options, source=Items(note_workers, 12))
    assert [(row["workers"], row["batches"]) for row in rows] == [(1, 3), (3, 3)]
    assert sorted(os.listdir(tmp_path)) == ["1 False", "1 True", "3 False", "3 True"]
    for row in rows:
        assert "The batches match." in row["verdict"]
        assert {len(result["rounds_ms"]) for result in row["contenders"].values()} == {2}
    assert [list(row["contenders"]) for row in rows] == [
        ["stock", "ring"],
        ["stock", "ring", "seed"],
    ]


def test_it_says_what_a_seed_gains(bench):
    source = Items(lambda index: time.sleep(0.1) or index, 4)
    out, _ = bench("--workers", "4", "--batch-size", "4", "--rounds", "1", source=source)
    assert "with seed= ms" in out and "With seed=, the ring is" in out


def test_a_seeded_loader_has_the_same_batches_on_both_transports(bench, tmp_path):
    def load(index):
        (tmp_path / str(on_ring())).touch()
        return torch.rand(1)

    loader = shmloader.make_loader(Items(load, 8), 2, shuffle=True, seed=0)
    (row,) = bench("--json", "--workers", "2", "--rounds", "1", source=loader)
    assert row["values_match"] is True and list(row["contenders"]) == ["stock", "ring"]
    assert sorted(os.listdir(tmp_path)) == ["False", "True"]


@pytest.mark.parametrize(
    "make",
    [
        DataLoader,
        lambda *args, **kwargs: DataLoader(*args, num_workers=2, **kwargs),
        lambda *args, **kwargs: shmloader.make_loader(*args, num_workers=2, **kwargs),
        lambda *args, **kwargs: types.SimpleNamespace(pipeline=[DataLoader(*args, **kwargs)]),
    ],
    ids=["no workers", "stock", "ring", "wrapped"],
)
def test_a_loader_keeps_its_settings_and_runs_on_both_transports(bench, tmp_path, make):
    def collate(samples):
        (tmp_path / f"{len(samples)} {on_ring()}").touch()
        return torch.tensor(samples) + torch.rand(1)

    loader = make(Items(int, 15), 5, shuffle=True, collate_fn=collate)
    before = dict(vars(loader))
    (row,) = bench("--json", *TINY, source=loader)
    assert row["values_match"] is True
    assert sorted(os.listdir(tmp_path)) == ["5 False", "5 True"]
    assert vars(loader) == before


def test_stock_is_still_stock_after_install(bench, tmp_path):
    shmloader.install()
    try:
        dataset = Items(lambda _: (tmp_path / str(on_ring())).touch() or 0, 2)
        bench(*TINY, source=DataLoader(dataset, num_workers=1))
    finally:
        shmloader.uninstall()
    assert sorted(os.listdir(tmp_path)) == ["False", "True"]


def test_an_endless_dataset_is_cut_short(bench):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(int, 1)

    (row,) = bench("--json", *TINY, source=Endless())
    assert (row["batches"], row["values_match"]) == (2, True)


def test_a_mismatch_fails_the_command(bench):
    out, _ = bench(*TINY, source=Items(lambda _: on_ring(), 64), status=1)
    assert re.search(r"(?m)^mine:make .* DIFFER$", out)
    assert "THE BATCHES DIFFER." in out


def test_data_that_no_seed_fixes_is_not_called_a_mismatch(bench):
    out, _ = bench(*TINY, source=Items(lambda _: os.urandom(8), 64))
    assert re.search(r"(?m)^mine:make .* unchecked$", out)
    assert "two seeded runs of stock differ too" in out


@pytest.mark.parametrize(
    ("fails", "status", "verdict"),
    [
        (on_ring, 1, "The ring fails on this data."),
        (lambda: not on_ring(), 0, "Stock fails here, and the ring works."),
        (lambda: True, 1, "The ring fails on this data, as does stock."),
    ],
)
def test_a_failure_is_reported_with_its_cause(bench, fails, status, verdict):
    out, _ = bench(*TINY, source=Items(lambda _: 1 / (not fails()), 64), status=status)
    assert verdict in out
    assert re.search("failed with ZeroDivisionError.*division by zero", out)


def test_a_batch_that_hangs_stock_does_not_hang_the_command(bench, monkeypatch):
    monkeypatch.setattr("shmloader._cli.target._TIMEOUT_SECONDS", 2)
    loader = DataLoader(Items(lambda _: threading.Lock(), 1), collate_fn=list)
    out, _ = bench(*TINY, source=loader, status=1)
    assert "stock failed with RuntimeError: DataLoader timed out" in out
    assert "ring failed with SerializationError" in out


def test_it_says_when_the_ring_gains_nothing(bench):
    # Sleep is all of the time on either transport.
    source = Items(lambda _: time.sleep(0.4) or "text", 1)
    out, _ = bench("--workers", "1", "--rounds", "3", source=source)
    assert "The ring gains nothing here" in out


@pytest.mark.parametrize(
    ("stock", "ring", "verdict"),
    [
        ([19, 20, 21], [9, 10, 11], "The ring is 2.0x as fast"),
        ([9, 10, 11], [19, 20, 21], "The ring is slower here: 0.50x"),
        ([105, 105, 105], [100, 100, 100], "The ring gains nothing"),
        ([8, 20, 21], [9, 10, 11], "The ring gains nothing"),
    ],
)
def test_a_gain_or_a_loss_must_stand_clear_of_the_spread(stock, ring, verdict):
    contenders = {"stock": {"rounds_ms": stock}, "ring": {"rounds_ms": ring}}
    row = {"contenders": contenders, "speedup": stock[1] / ring[1], "values_match": True}
    assert _verdict(row).startswith(verdict)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "tokens,nope"], "no workload 'nope'. Choose from images"),
        (["--batch-size", "4"], "--batch-size is for your own dataset"),
        (["--workers", "2,-1"], "0 or more, not '-1'"),
        (["--rounds", "many"], "1 or more, not 'many'"),
        (["json"], "expected module:callable"),
        (["json:"], "expected module:callable"),
        (["absent_module:make"], "cannot import absent_module"),
        ([".relative:make"], "cannot import .relative"),
        (["json:absent"], "has no attribute 'absent'"),
        (["json:loads"], "json:loads must take no arguments"),
        (["os:getpid"], "not a dataset or a DataLoader"),
        (["os:getcwd"], "not a dataset or a DataLoader"),
        (["itertools:count"], "not a dataset or a DataLoader"),
        (["builtins:list"], "is empty"),
        (["json:loads", "--workloads", "tokens"], "either module:callable or --workloads"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(bench, arguments, message):
    out, err = bench(*arguments, status=2)
    assert message in err
    assert out == ""


@dataclasses.dataclass
class Holder:
    value: object


def cycle(value):
    holder = Holder([value])
    holder.value.append(holder)
    return holder


def distinct_batches():
    rows, _ = Patterns(1, 64)[0]
    tensors = [rows, rows + 1, rows.flip(0), rows.view(4, 4), rows.view(torch.float32), rows[:0]]
    return [
        *tensors,
        *(tensor.numpy() for tensor in tensors),
        *(wrap(t) for t in tensors[:2] for wrap in (Holder, cycle, lambda t: {"a": t}, list)),
        *({"b": rows}, (rows,), [rows], [[1], 2], [[1, 2]], {1, 9}, {1, 2}, 1, 1.0, "1", None),
        *(np.array([rows, "a"], dtype=object), np.float32(1), np.float32(2), rows.bfloat16()),
        *(torch.float16, torch.strided, re.compile("a"), re.compile("b"), cycle, len),
    ]


def test_checksums_tell_batches_apart_wherever_they_lie():
    first, second = distinct_batches(), distinct_batches()
    sums = [checksum(batch) for batch in first]
    assert sums == [checksum(batch) for batch in second]
    assert len(set(sums)) == len(sums)
    matrix = torch.rand(4, 3)
    assert checksum(matrix.T) == checksum(matrix.T.contiguous())
    assert checksum({1, 9}) == checksum({9, 1})
