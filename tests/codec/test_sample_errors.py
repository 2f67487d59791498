"""With no option set, an error names its sample. Stock is the oracle for all else about it."""

import collections
import gc
import json
import multiprocessing
import os
import pickle
import subprocess
import threading
import traceback
import urllib.error

import numpy as np
import pytest
import torch
from support.data import Items
from support.faults import Faults
from torch.utils.data import Subset

from shmloader import WorkerDiedError, make_loader


@pytest.mark.parametrize(
    "wrap", [lambda it: it, lambda it: Subset(Subset(it, range(999)), range(999))]
)
def test_a_crash_names_the_one_sample(wrap, tmp_path):
    dataset = wrap(Items(Faults(tmp_path, {777: ["segfault"]}).at, 999))
    with pytest.raises(WorkerDiedError, match="SIGSEGV while loading sample index 777") as raised:
        list(make_loader(dataset, 256, num_workers=2))
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.worker, error.exitcode, error.index) == (1, -11, 777)
    assert "776, " not in str(raised.value)


def test_a_crash_at_no_sample_has_no_index(tmp_path):
    faults = Faults(tmp_path, {2: ["exit"]})
    loader = make_loader(range(2), 2, num_workers=1, collate_fn=lambda batch: faults.at(len(batch)))
    with pytest.raises(WorkerDiedError, match=r"sample indices \[0, 1\]\.") as raised:
        list(loader)
    assert (raised.value.worker, raised.value.exitcode, raised.value.index) == (0, 3, None)


class TwoFields(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path} at {line}")
        self.path, self.line, self.lock = path, line, threading.Lock()


class OneField(ValueError):
    def __init__(self, path):
        super().__init__(path)
        self.path = path


# What raises each, and the fields that it must arrive with.
ERRORS = {
    subprocess.CalledProcessError: (
        lambda: subprocess.run("echo no; exit 4", shell=True, check=True, capture_output=True),
        {"returncode": 4, "output": b"no\n"},
    ),
    FileNotFoundError: (lambda: open("/no/file"), {"errno": 2, "filename": "/no/file"}),  # noqa: SIM115
    UnicodeDecodeError: (b"a\xff".decode, {"start": 1, "object": b"a\xff"}),
    json.JSONDecodeError: (lambda: json.loads("[1,"), {"pos": 3}),
    ModuleNotFoundError: (lambda: __import__("no_such"), {"name": "no_such"}),
    KeyError: (lambda: {}["label"], {}),
    AttributeError: (lambda: "".label, {"name": "label"}),
    TwoFields: (lambda: throw(TwoFields("a.csv", 7)), {"path": "a.csv", "line": 7}),
    OneField: (lambda: throw(OneField("a.csv")), {"path": "a.csv"}),
}


def throw(error):
    raise error


def error_of(dataset, transport="ring", batch_size=4):
    # Stock cannot send a lambda.
    options = (
        {"transport": "stock", "multiprocessing_context": "fork"} if transport == "stock" else {}
    )
    with pytest.raises(Exception) as raised:
        list(make_loader(dataset, batch_size, num_workers=1, **options))
    return raised.value


@pytest.mark.parametrize("cls", ERRORS, ids=lambda cls: cls.__name__)
def test_an_exception_keeps_its_type_and_fields_and_passes_for_stocks(cls):
    fail, fields = ERRORS[cls]
    dataset = Items(lambda index: fail() if index == 6 else index, 8)
    got, stock = error_of(dataset), error_of(dataset, "stock")
    assert isinstance(got, cls) and isinstance(got, type(stock))
    assert {name: getattr(got, name) for name in fields} == fields
    assert "While loading sample index 6" in str(got)
    lines, expected = str(got).splitlines(), str(stock).splitlines()
    assert (lines[:2], lines[-1]) == (expected[:2], expected[-1])
    assert got.args == (str(got),)
    assert type(got) is cls or fields
    assert isinstance(pickle.loads(pickle.dumps(got)), type(stock))


def test_an_error_in_getitems_names_the_batch():
    class AtOnce(Items):
        def __getitems__(self, indices):
            raise OSError("no database")

    assert "While loading sample indices [0, 1, 2, 3]" in str(error_of(AtOnce(int, 4)))


Pair = collections.namedtuple("Pair", "label image")


def image(index, size=8):
    return torch.zeros(1 if index == 12 else 3, size, size)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (image, "sample has the shape [1, 8, 8] at sample index 12, and [3, 8, 8] in 3 of the 4"),
        (lambda i: (image(i, 99), i), "sample[0] has the shape [1, 99, 99] at sample index 12"),
        (lambda i: {"id": "x", "views": [image(i).numpy()]}, 'sample["views"][0] has the shape'),
        (lambda i: Pair(np.int64(i), image(i)), "sample.image has the shape [1, 8, 8]"),
        (lambda i: [1] * (2 + (i == 14)), "sample has the length 3 at sample index 14"),
    ],
)
def test_default_collate_names_the_odd_sample_and_its_field(make, field):
    got = error_of(Items(make, 16))
    assert type(got) is RuntimeError and field in str(got)
    assert str(got).startswith("Caught RuntimeError in DataLoader worker process 0.")


@pytest.mark.parametrize("options", [{}, {"max_bad_samples": 3}], ids=str)
def test_stop_iteration_still_ends_the_epoch_with_a_warning(options):
    dataset = Items(lambda index: next(iter([index][: index != 5])), 20)
    with pytest.warns(RuntimeWarning, match="ends early.*sample index 5.*StopIteration"):
        assert list(make_loader(dataset, None, num_workers=2, **options)) == [0, 1, 2, 3, 4]


def http_error():
    return urllib.error.HTTPError("url", 503, "busy", {}, open(os.devnull, "rb"))


@pytest.mark.parametrize(
    "make",
    [http_error, lambda: SyntaxError("broken PNG"), lambda: subprocess.CalledProcessError(1, "x")],
)
def test_any_error_can_be_logged_and_leaves_no_worker(make):
    def load(index):
        raise make()

    gc.disable()
    try:
        list(make_loader(Items(load, 1), num_workers=1))
    except Exception as error:
        text = "".join(traceback.format_exception(error))
    finally:
        workers = multiprocessing.active_children()
        gc.enable()
    assert "Caught " in text and "sample index 0" in text
    assert not workers


@pytest.mark.parametrize("task", [slice(0, 2), iter([0, 1])])
def test_a_task_that_cannot_be_listed_keeps_its_error(task):
    class Failing(Items):
        def __getitems__(self, indices):
            raise OSError("no disk")

    with pytest.raises(OSError, match="no disk"):
        list(make_loader(Failing(int, 2), batch_sampler=[task], num_workers=1))
