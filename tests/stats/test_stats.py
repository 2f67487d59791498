"""stats(): its counts, its text, and which loader it answers for."""

import dataclasses
import json
import time
import types

import pytest
import torch
from support.data import Items, KiB, MiB, Patterns
from support.epochs import run_epochs
from support.lacks import lacks
from torch.utils.data import DataLoader

from shmloader import RingContext, make_loader, stats


def slow(index):
    time.sleep(0.05)
    return index


def test_a_loader_that_has_not_run():
    result = stats(make_loader(Patterns(4), num_workers=1))
    assert (result.transport, result.batches, result.bytes) == ("ring", 0, 0)
    assert str(result) == "transport  ring\nNo batch has been received yet."


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda data: DataLoader(data, num_workers=1), "is on stock"),
        (lambda data: make_loader(data, num_workers=1, transport="stock"), "is on stock"),
        (DataLoader, "has no workers"),
        (make_loader, "has no workers"),
    ],
)
def test_a_loader_off_the_ring_says_why(make, why):
    result = run_epochs(make(Patterns(1)))  # With more batches, a slow host would give advice.
    assert (result.transport, result.batches) == ("stock", 0)
    assert result.verdict == f"The ring is not in use: this loader {why}."


@pytest.mark.filterwarnings("ignore:shmloader:RuntimeWarning")
@pytest.mark.parametrize(
    ("size", "kind"), [(64, "copied"), (512 * KiB, "zero_copy"), (8 * MiB, "streamed")]
)
@pytest.mark.needs("hole punching")
def test_each_batch_is_counted_by_how_it_came(size, kind):
    result = run_epochs(make_loader(Patterns(3, size), num_workers=1, ring_bytes="4MiB"))
    kinds = {name: getattr(result, name) for name in ("zero_copy", "copied", "streamed")}
    assert kinds == dict.fromkeys(kinds, 0) | {kind: 3}
    assert result.batches == 3
    assert 3 * size <= result.bytes <= 3 * (size + KiB)


@pytest.mark.parametrize("persistent", [False, True])
def test_counts_add_up_over_epochs_and_sizes_do_not(persistent):
    loader = make_loader(
        Patterns(8, 256 * KiB), num_workers=2, persistent_workers=persistent, ring_bytes="8MiB"
    )
    first, third = run_epochs(loader), run_epochs(loader, 2)
    assert (first.batches, third.batches) == (8, 24)
    assert third.bytes == pytest.approx(3 * first.bytes, rel=0.01)
    assert first.segment_bytes == third.segment_bytes == 16 * MiB
    assert 2 * 256 * KiB <= first.high_water_bytes <= third.high_water_bytes <= 16 * MiB


def test_counts_are_current_in_the_middle_of_an_epoch():
    loader = make_loader(Patterns(4), num_workers=1)
    assert [stats(loader).batches for _ in loader] == [1, 2, 3, 4]


def test_errors_and_ends_of_iterables_are_not_batches():
    class Three(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    assert run_epochs(make_loader(Three(), num_workers=2)).batches == 6
    loader = make_loader(Items(lambda index: 1 / (2 - index), 3), num_workers=1)
    with pytest.raises(ZeroDivisionError):
        run_epochs(loader)
    assert stats(loader).batches == 2


@pytest.mark.needs("hole punching")
def test_the_text_and_the_fields():
    result = run_epochs(make_loader(Patterns(4, MiB), num_workers=1, ring_bytes="8MiB"))
    *rows, verdict = str(result).splitlines()
    names = [row.split()[0] for row in rows]
    assert names[:5] == ["transport", "batches", "memory", "trainer", "workers"]
    assert rows[1].endswith(" MiB): 4 zero-copy")
    assert rows[2].startswith("memory     8 MiB of segments, with up to ")
    assert (result.worker_bytes > 0) == ("private to the workers" in rows[2])
    assert result.worker_bytes > 0 or lacks("a count of private memory")
    assert result._repr_html_().count("<tr>") == len(rows)
    assert verdict == result.verdict
    assert json.loads(json.dumps(dataclasses.asdict(result)))["batches"] == 4


def test_small_batches_are_not_said_to_be_copied():
    text = str(run_epochs(make_loader(range(100), num_workers=1)))
    assert "all small enough" in text and "copied" not in text and "0 bytes" not in text


def test_the_parts_add_up():
    loader, began = make_loader(Items(slow, 8), num_workers=2), time.monotonic()
    it = run_epochs(loader, 2, step_seconds=0.01)
    parts = it.step_seconds + it.batch_wait_seconds + it.sampler_seconds + it.startup_seconds
    assert 16 * 0.01 <= it.step_seconds < parts <= time.monotonic() - began
    parts = it.cpu_seconds + it.io_seconds + it.core_wait_seconds + it.collate_seconds
    assert 0.8 <= parts <= it.loading_seconds


def test_time_between_epochs_is_not_taken_for_training():
    loader, in_epochs = make_loader(range(4), num_workers=1, persistent_workers=True), 0
    for _ in range(2):
        time.sleep(0.5)
        began = time.monotonic()
        list(loader)
        in_epochs += time.monotonic() - began
    assert 0 < stats(loader).step_seconds < in_epochs


def test_loaders_that_share_a_context_count_their_own_batches():
    context = RingContext()
    short, long = (
        DataLoader(Patterns(length), num_workers=1, multiprocessing_context=context)
        for length in (2, 5)
    )
    run_epochs(short), run_epochs(long)
    assert (stats(short).batches, stats(long).batches) == (2, 5)


def test_a_loader_answers_for_the_copy_that_a_framework_ran():
    original = make_loader(Patterns(3), num_workers=1)
    rebuilt = DataLoader(
        original.dataset, num_workers=1, multiprocessing_context=original.multiprocessing_context
    )
    assert run_epochs(rebuilt).batches == stats(original).batches == 3


def test_wrappers_are_looked_through():
    expected = run_epochs(loader := make_loader(Patterns(3), num_workers=1))
    wrap = types.SimpleNamespace
    for wrapper in (
        wrap(base_dataloader=loader),
        wrap(pipeline=[loader, print]),
        wrap(_dataloader=wrap(base_dataloader=loader)),
    ):
        assert stats(wrapper) == expected


@pytest.mark.parametrize("pipeline", [print, [print], "resize"])
def test_a_loader_whose_attribute_is_named_as_a_wrappers_is(pipeline):
    loader = make_loader(Patterns(3), num_workers=1)
    loader.pipeline = pipeline
    assert run_epochs(loader).batches == 3


@pytest.mark.parametrize("given", [None, [1], Patterns(1), types.SimpleNamespace(num_workers=2)])
def test_anything_else_is_refused(given):
    with pytest.raises(TypeError, match=f"takes a DataLoader, but got a {type(given).__name__}"):
        stats(given)
