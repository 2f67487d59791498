"""Datasets that plain pickle cannot send to a spawned worker, or would send whole."""

import functools
import json
import mmap
import pickle
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support.data import Items, MiB, assert_same
from support.fresh import environment
from torch.utils.data import ConcatDataset, Dataset

from shmloader import SerializationError, make_loader

SCRIPT = """
import dataclasses, functools, json, sys, threading
import torch, shmloader

lock, offset, settings = threading.Lock(), None, {}

class Config:
    bias = 0

config = Config()

def bias():
    return settings["bias"] + config.bias

def start(worker):
    global offset
    offset = 100

def scaled(by):
    return lambda number: number * by

if __name__ == "__main__":
    import math
    settings["bias"], config.bias = 700, 300

    @dataclasses.dataclass
    class Row:
        number: int

    class Refusal(Exception):
        pass

    class Data(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = shmloader.SharedList(map(Row, range(3)))
            self.scale = scaled(torch.tensor(2))
        def __len__(self): return 4
        @functools.cached_property
        def one(self): return math.floor(1.5)
        @functools.lru_cache
        def __getitem__(self, index):
            if index == 3: raise Refusal
            assert isinstance(self.rows[index], Row)
            return int(self.scale(self.rows[index].number)) + self.one

    collate = lambda number: Row(number + offset + bias() + (LOCK))
    for method, persistent in (("spawn", False), ("forkserver", True)):
        rows = []
        try:
            rows.extend(shmloader.make_loader(
                Data(), None, num_workers=1, collate_fn=collate, worker_init_fn=start,
                multiprocessing_context=method, persistent_workers=persistent,
            ))
        except Refusal:
            print(json.dumps([row.number for row in rows if type(row) is Row]))
"""


@pytest.mark.parametrize("has_a_file", [True, False])
def test_lambdas_closures_and_classes_that_a_worker_cannot_import(has_a_file, tmp_path):
    # A worker that imports the script has a lock of its own.
    script = SCRIPT.replace("LOCK", "lock.locked()" if has_a_file else "0")
    (path := tmp_path / "train.py").write_text(script)
    command = [sys.executable, *([path] if has_a_file else ["-c", script])]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert list(map(json.loads, done.stdout.splitlines())) == [[1101, 1103, 1105]] * 2, done.stderr


REBOUND = """
import threading, shmloader
from copyreg import _extension_cache as imported
import copyreg
database = None

def collate(batch):
    global database
    database = database or threading.Lock()
    return copyreg._extension_cache.get("mark")

if __name__ == "__main__":
    collate = collate if collate([]) is None else None
    print(*shmloader.make_loader(
        [0], num_workers=1, collate_fn=collate, multiprocessing_context="spawn",
        worker_init_fn=lambda _: imported.update(mark="seen"),
    ))
"""


def test_what_a_worker_imports_stays_its_own(tmp_path):
    (path := tmp_path / "train.py").write_text(REBOUND)
    done = subprocess.run([sys.executable, path], env=environment(), capture_output=True, text=True)
    assert done.stdout == "seen\n", done.stderr


SETTINGS = """
SEEDS = {"base": 0}
STATE, NAMES = {"by": 1, "parts": [{"seeds": SEEDS}]}, ["early"]

def worker():
    return STATE["worker"], SEEDS["base"], STATE["parts"][0]["seeds"]["own"]
"""

SET_UP_LATE = """
import multiprocessing, sqlite3, sys, threading, shmloader
from settings import STATE, NAMES, SEEDS, worker
EPOCH, local = multiprocessing.get_context("spawn").Value("i", 0), threading.local()
_db = _file = _shift = None

def lookup(number):
    global _db, _file, _shift
    _shift = _shift or abs
    _db, _file, local.used = _db or sqlite3.connect(":memory:"), _file or open(__file__), True
    return _db.execute("select ?", [_shift(number) + EPOCH.value]).fetchone()[0]

def start(number):
    STATE["worker"], SEEDS["own"] = number, 7

if __name__ == "__main__":
    STATE["by"], EPOCH.value = lookup(10), 100
    STATE["scale"] = lambda number: number * STATE["by"]
    STATE["parts"][0]["seeds"]["base"] = 5
    _shift = lambda number: number + 1
    NAMES.append("late")
    print(*shmloader.make_loader(
        [(2, STATE)], None, num_workers=1, multiprocessing_context="spawn", worker_init_fn=start,
        collate_fn=lambda it: f"{STATE['scale'](lookup(it[0]))} {NAMES[-1]} {worker()}",
    ))
"""


def test_a_lambda_gets_changed_settings_and_its_helper_opens_its_own_connection(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    (path := tmp_path / "train.py").write_text(SET_UP_LATE)
    done = subprocess.run([sys.executable, path], env=environment(), capture_output=True, text=True)
    assert done.stdout == "1030 late (0, 5, 7)\n", done.stderr


CONF = """
import argparse, random, sqlite3, threading, torch
SCALE, MISSING, cfg = 1, object(), argparse.Namespace(scale=1)
guarded = argparse.Namespace(scale=1, lock=threading.Lock())

class Imported:
    scale = 1

def update(settings, **values):
    vars(settings).update(values)

RNG, scratch, _ready, _db = random.Random(), torch.zeros(1), False, None
JITTER = argparse.Namespace(rng=RNG)
TABLE = {"calls": 0}
COUNTER = argparse.Namespace(table=TABLE)

def counts_in(table):
    return COUNTER.table is table

class Scales:
    factor = 1

    @classmethod
    def apply(cls, number):
        return number * cls.factor

def rescaled(number):
    return number * SCALE

def new_rescaler():
    return lambda number: rescaled(number)

def jitter():
    return JITTER.rng.random()

def query():
    global _ready, _db
    if not _ready:
        _ready, _db = True, sqlite3.connect(":memory:")
    return _db.execute("select 9").fetchone()[0]
"""

CHANGED_IN_MAIN = """
import sys, types, shmloader, conf, numpy as np, torch
from random import random
from conf import MISSING, Imported, cfg, update

def scaled(number, by=MISSING, settings=cfg):
    return number * conf.SCALE * settings.scale if by is MISSING else None

class Scaler:
    def __call__(self, number):
        return number * Imported.scale * conf.guarded.scale

class CFG:
    scale = 1

class Twice:
    def __call__(self, number): return "the first"

def main():
    CFG.scale, Imported.scale, conf.SCALE, conf.guarded.scale = 2, 3, 5, 11
    update(cfg, scale=7)
    conf.Scales.factor = 13
    made = type("Made", (), {"__call__": lambda self, number: number + CFG.scale})
    setattr(sys.modules[__name__], "Made", made)
    scaler, key = Scaler(), "SCALE"
    functions = [
        lambda n: n * CFG.scale,
        lambda n: n * Imported.scale,
        lambda n: n * conf.SCALE,
        lambda n: n * cfg.scale,
        lambda n: scaled(n),
        lambda n: scaler(n),
        lambda n: n * getattr(conf, key),
        lambda n: (random(), np.random.rand(), print(end="", file=sys.stderr)),
        made(),
        lambda n: conf.Scales.apply(n),
        conf.new_rescaler(),
        Twice(),
    ]
    for function in functions:
        for method in ("fork", "forkserver"):
            torch.manual_seed(0)
            loader = shmloader.make_loader(
                [1, 1], None, num_workers=2, collate_fn=function, multiprocessing_context=method
            )
            print(list(loader))

if __name__ == "__main__":
    class Twice:
        def __call__(self, number): return "the second"
    main()
"""


def run_script(text, folder):
    (folder / "conf.py").write_text(CONF)
    (path := folder / "train.py").write_text(text)
    return subprocess.run([sys.executable, path], env=environment(), capture_output=True, text=True)


def test_a_function_that_goes_by_value_sees_what_it_would_under_fork(tmp_path):
    done = run_script(CHANGED_IN_MAIN, tmp_path)
    lines = done.stdout.splitlines()
    assert lines[:14:2] == [str([it] * 2) for it in (2, 3, 5, 7, 35, 33, 5)], done.stderr
    assert len(lines) == 24 and lines[1::2] == lines[::2], done.stderr


STAYS_THE_WORKERS_OWN = """
import random, time, torch, shmloader, conf
SCRATCH = torch.empty(1 << 16)

def jitter(_):
    return conf.jitter() == random.Random(5).random()

def epoch(function, count=2, **options):
    print(list(shmloader.make_loader(
        range(count), None, num_workers=2, collate_fn=function, multiprocessing_context="spawn",
        **options,
    )))

if __name__ == "__main__":
    conf.query(), SCRATCH.fill_(1)
    epoch(jitter, worker_init_fn=lambda _: conf.RNG.seed(5))
    epoch(lambda n: conf.counts_in(conf.TABLE) and conf.query())
    epoch(
        lambda n: (SCRATCH.fill_(n), conf.scratch.fill_(n), time.sleep(0.01))
        and SCRATCH[0].item() == conf.scratch.item() == n,
        count=40,
    )
    print(SCRATCH[0].item(), conf.scratch.item())
"""


def test_a_lambda_leaves_a_module_whole_and_each_worker_its_own_scratch_tensor(tmp_path):
    done = run_script(STAYS_THE_WORKERS_OWN, tmp_path)
    expected = [[True] * 2, [9, 9], [True] * 40, "1.0 0.0"]
    assert done.stdout.splitlines() == list(map(str, expected)), done.stderr


CANNOT_BE_SENT = """
import sqlite3, shmloader, conf
DB = sqlite3.connect(":memory:")

if __name__ == "__main__":
    conf.DB = DB
    class Late:
        def __call__(self, batch): return DB
    for function in (lambda batch: DB, lambda batch: conf.DB, Late()):
        try:
            iter(shmloader.make_loader(
                [1], num_workers=1, collate_fn=function, multiprocessing_context="spawn"
            ))
        except shmloader.SerializationError as error:
            print(error)
"""


def test_iter_names_a_global_that_cannot_be_sent(tmp_path):
    done = run_script(CANNOT_BE_SENT, tmp_path)
    assert re.findall(r"uses the global (\S+),", done.stdout) == ["DB", "conf.DB", "DB"], (
        done.stderr
    )


BY_NAME = """
import os, sqlite3, shmloader
DB = sqlite3.connect(":memory:")
os.write(1, b"imported\\n")

def collate(batch):
    return DB.execute("select 7").fetchone()[0]

if __name__ == "__main__":
    print(*shmloader.make_loader(
        [1], num_workers=1, collate_fn=collate, multiprocessing_context="spawn"
    ))
"""


def test_a_name_that_the_worker_has_goes_by_name_and_starts_it_once(tmp_path):
    done = run_script(BY_NAME, tmp_path)
    assert done.stdout.split() == ["imported", "imported", "7"], done.stderr


class Reading(Dataset):
    def __init__(self, label_db=None):
        self.reader = SimpleNamespace(path="labels", label_db=label_db)

    def __len__(self):
        return 1


def holding(lock):
    return lambda batch: lock


@pytest.mark.parametrize(
    ("dataset", "options", "path"),
    [
        (
            ConcatDataset([Reading(), Reading(threading.Lock())]),
            {},
            "dataset.datasets[1].reader.label_db (a lock)",
        ),
        (Reading(sys.__stdin__), {}, "dataset.reader.label_db (a TextIOWrapper)"),
        ([0], {"collate_fn": holding(threading.Lock())}, "collate_fn's lock (a lock)"),
        (
            [0],
            {"worker_init_fn": functools.partial(print, end=(n for n in ()))},
            'worker_init_fn.keywords["end"] (a generator)',
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_what_cannot_be_sent_is_named(dataset, options, path):
    with pytest.raises(TypeError) as raised:  # As on stock.
        iter(make_loader(dataset, num_workers=1, multiprocessing_context="spawn", **options))
    assert isinstance(raised.value, SerializationError)
    assert str(raised.value).startswith(f"cannot send {path} to a worker: TypeError: cannot pickle")
    assert "'spawn'" in str(raised.value) and "worker_init_fn" in str(raised.value)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def memory_under(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return array


@pytest.mark.needs("/proc")
def test_a_large_read_only_memmap_goes_as_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr("shmloader._dataset.mapped_arrays._LEAST_BYTES", MiB)
    values = np.arange(MiB, dtype=np.float32).reshape(-1, 256)
    for name in ("kept", "renamed", "replaced", "writable"):
        np.save(tmp_path / name, values)
    whole = np.load(tmp_path / "kept.npy", mmap_mode="r")
    later = np.memmap(tmp_path / "kept.npy", np.float32, "r", offset=MiB + 128)
    renamed, replaced = (np.load(tmp_path / f"{it}.npy", "r") for it in ("renamed", "replaced"))
    (tmp_path / "renamed.npy").rename(tmp_path / "new name")
    (tmp_path / "replaced.npy").unlink()
    np.save(tmp_path / "replaced", -values)
    mapped = [whole, whole[3::2, 5:], np.asarray(whole).T, later, renamed]
    arrays = [*mapped, whole[:, ::-1], replaced, np.load(tmp_path / "writable.npy", mmap_mode="r+")]

    def load(index):
        array = arrays[index]
        seen = np.array(array), type(array).__name__, isinstance(memory_under(array), mmap.mmap)
        array[-1] = array[-1]  # Stock's copy can be written to.
        return seen

    loader = make_loader(
        Items(load, 8), num_workers=1, collate_fn=max, multiprocessing_context="spawn"
    )
    expected = [(np.array(it), type(it).__name__, n < len(mapped)) for n, it in enumerate(arrays)]
    batches = iter(loader)
    (tmp_path / "kept.npy").unlink()
    assert_same(list(batches), expected)
