"""What checkpoints hold: pickles from earlier releases load, and new ones name nothing private.

stored/format_1.pickle was written by release c57b6bf, after an epoch of each loader on the ring:

    context    RingContext("fork", ring_bytes="2MiB", stall_warning=7)
    made       make_loader(range(8), 4, num_workers=1, ring_bytes="2MiB")
    given      DataLoader(range(8), 4, num_workers=1, multiprocessing_context=a 2 MiB RingContext)
    stock      make_loader(range(8), 4, num_workers=1, transport="stock")
    installed  DataLoader(range(8), 4, num_workers=1), under install(ring_bytes="4MiB")
    stats      stats(made)

stored/format_2.pickle was written by release 890186a. It has a separate pickle of each of these.
Each loader is make_loader(range(8), 4, ...), and had run an epoch.

    context       a RingContext with every option
    made          num_workers=1, ring_bytes="2MiB", max_restarts=1
    auto          num_workers="auto"
    no workers    ring_bytes="2MiB"
    device        device="meta"
    stock device  num_workers=1, transport="stock", device="meta"
    given         a DataLoader with one worker and RingContext(device="meta")
    list          a SharedList
    stats         stats(made)

stored/format_3.pickle.gz has, by protocol, a pickle of `format_3_values()`. It has the first forms
of a SharedCache, and of a SharedList that is stored as its bytes.
"""

import gzip
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from support.data import MiB, assert_same
from support.fresh import run_fresh
from torch.utils.data import DataLoader

import shmloader
from shmloader import RingContext, SharedCache, SharedList, make_loader

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format_1.pickle"
FORMAT_2 = FORMAT_1.with_name("format_2.pickle")
FORMAT_3 = FORMAT_1.with_name("format_3.pickle.gz")


def epoch(loader):
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    stats = shmloader.stats(loader)
    return stats.transport, stats.batches, stats.segment_bytes


def use_format_1(stored_again):
    stored = pickle.loads(FORMAT_1.read_bytes())
    if stored_again:
        stored = pickle.loads(pickle.dumps(stored))
    assert repr(stored["context"]) == "RingContext('fork', ring_bytes=2097152, stall_warning=7)"
    assert (stored["stats"].transport, stored["stats"].batches) == ("ring", 2)
    assert epoch(stored["made"]) == epoch(stored["given"]) == ("ring", 2, 2 * MiB)
    assert epoch(stored["installed"]) == ("stock", 0, 0)
    shmloader.install(ring_bytes="4MiB")
    assert epoch(stored["installed"]) == ("ring", 2, 4 * MiB)
    return epoch(stored["stock"])


@pytest.mark.parametrize("stored_again", [False, True])
def test_format_1_loads_and_runs(stored_again):
    assert run_fresh(use_format_1, stored_again) == ("stock", 0, 0)


@pytest.mark.parametrize("stored_again", [False, True])
def test_format_2_loads_and_runs_and_patches_nothing(stored_again):
    before = dict(vars(DataLoader))
    stored = {name: pickle.loads(it) for name, it in pickle.loads(FORMAT_2.read_bytes()).items()}
    if stored_again:
        stored = pickle.loads(pickle.dumps(stored))
    assert repr(stored["context"]) == (
        "RingContext('fork', ring_bytes=2097152, stall_warning=7, max_restarts=2, "
        "max_bad_samples=3, sample_timeout=60, device='meta')"
    )
    assert_same(list(stored["list"]), [{"n": 1, "t": torch.ones(2)}, "two", (3,)])
    assert (stored["stats"].transport, stored["stats"].batches) == ("ring", 2)
    assert epoch(stored["made"]) == ("ring", 2, 2 * MiB)
    assert (
        epoch(stored["auto"])[0] == "ring"
        and stored["auto"].multiprocessing_context._chooses_workers
    )

    idle = stored["no workers"]
    assert (epoch(idle), idle.multiprocessing_context) == (("stock", 0, 0), None)
    assert shmloader.stats(idle).steps == 2
    idle.num_workers = 1
    assert epoch(idle) == ("ring", 2, 2 * MiB)

    for name, transport in {"device": "stock", "stock device": "stock", "given": "ring"}.items():
        assert [batch.is_meta for batch in stored[name]] == [True, True]
        assert shmloader.stats(stored[name]).transport == transport
    assert type(stored["given"]) is DataLoader
    assert vars(DataLoader).keys() - before.keys() <= {"__slotnames__"}
    assert vars(DataLoader).items() >= before.items()


def format_3_items():
    tensors = torch.arange(6).view(2, 3).t(), torch.ones(2, requires_grad=True)
    return [{"n": 1, "t": tensors}, "two", bytes(MiB), torch.nn.Parameter(torch.ones(2))]


def format_3_values():
    return {"list": SharedList(format_3_items()), "cache": SharedCache(abs, "2MiB")}


@pytest.mark.parametrize("protocol", [2, 5])
def test_format_3_loads(protocol):
    stored = pickle.loads(pickle.loads(gzip.decompress(FORMAT_3.read_bytes()))[protocol])
    assert_same(list(stored["list"]), format_3_items())
    assert (stored["cache"](-3), repr(stored["cache"])) == (3, "<SharedCache of abs, up to 2 MiB>")


def test_a_list_and_a_cache_name_nothing_private_even_inside_their_items():
    values = format_3_values()
    values["info"] = values["cache"].cache_info()
    assert our_names_in(values) == {"shmloader SharedList", "shmloader SharedCache"}
    assert pickle.dumps(values, 2).count(b"shmloader") == 2


def our_names_in(value):
    operations = pickletools.genops(pickle.dumps(value, 2))
    return {name for op, name, _ in operations if op.name == "GLOBAL" and "shmloader" in name}


def test_new_pickles_name_only_public_classes():
    shmloader.install()
    try:
        loaders = [
            make_loader(range(8), 4),
            make_loader(range(8), 4, num_workers=1),
            DataLoader(range(8), 4, num_workers=1, multiprocessing_context=RingContext()),
            DataLoader(range(8), 4, num_workers=1),
        ]
        for loader in loaders:
            epoch(loader)
            assert our_names_in(loader) - {"shmloader RingLoader"} == {"shmloader RingContext"}
    finally:
        shmloader.uninstall()


class Tagged(RingContext):
    pass


def test_a_subclass_keeps_its_own_attributes():
    context = Tagged("spawn", stall_warning=None)
    context.tag = "mine"
    twin = pickle.loads(pickle.dumps(context))
    assert (type(twin), twin.tag, repr(twin)) == (Tagged, "mine", repr(context))


@pytest.mark.skipif(not hasattr(torch.serialization, "safe_globals"), reason="needs torch 2.5")
def test_torch_loads_a_context_once_its_class_is_allowed():
    file = io.BytesIO()
    torch.save(RingContext(ring_bytes=MiB), file)
    with torch.serialization.safe_globals([RingContext]):
        context = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert repr(context) == repr(RingContext(ring_bytes=MiB))
