"""stats(): its counts, its verdicts, and which loader it answers for."""

import dataclasses
import json
import time
import types

import pytest
import torch
from support.data import Items, KiB, MiB, Patterns
from torch.utils.data import DataLoader

from shmloader import RingContext, make_loader, stats


def run_epochs(loader, epochs=1, step_seconds=0.0):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_seconds)
    return stats(loader)


def slow(index):
    time.sleep(0.05)
    return index


class SlowToPickle:
    def __reduce__(self):
        time.sleep(0.05)
        return int, ()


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
    result = run_epochs(make(Patterns(2)))
    assert (result.transport, result.batches) == ("stock", 0)
    assert str(result) == f"transport  stock\nThe ring is not in use: this loader {why}."


@pytest.mark.filterwarnings("ignore:shmloader:RuntimeWarning")
@pytest.mark.parametrize(
    ("size", "kind"), [(64, "copied"), (512 * KiB, "zero_copy"), (8 * MiB, "streamed")]
)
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


def test_the_text_and_the_fields():
    result = run_epochs(make_loader(Patterns(4, MiB), num_workers=1, ring_bytes="8MiB"))
    *rows, verdict = str(result).splitlines()
    assert " ".join(row.split()[0] for row in rows) == "transport batches segments trainer workers"
    assert rows[1].endswith(" MiB): 4 zero-copy, 0 copied, 0 streamed")
    assert rows[2].startswith("segments   8 MiB, high-water mark ")
    assert verdict == result.verdict
    assert json.loads(json.dumps(dataclasses.asdict(result)))["batches"] == 4


# Sleeps decide each verdict, by a margin that a busy host does not close.


def test_slow_samples_blame_the_workers():
    result = run_epochs(make_loader(Items(slow, 20), num_workers=1))
    assert result.verdict.startswith("The workers are the bottleneck")
    assert result.loading_seconds >= 0.95 > result.sending_seconds
    assert result.wait_seconds > 0.5


def test_a_slow_step_blames_the_trainer():
    loader = make_loader(Items(int, 8), num_workers=1, persistent_workers=True)
    result = run_epochs(loader, step_seconds=0.1)
    # A slow start is outweighed in the end.
    while "keeps up" not in result.verdict and result.batches < 200:
        result = run_epochs(loader, step_seconds=0.1)
    assert result.verdict.startswith("The loader keeps up")
    assert result.idle_seconds > 0.3 > result.loading_seconds


def test_a_slow_start_suggests_persistent_workers():
    loader = make_loader(Items(int, 2), num_workers=1, worker_init_fn=lambda _: time.sleep(0.4))
    result = run_epochs(loader, 2)
    assert result.verdict.startswith("Worker start-up is the bottleneck")
    assert "persistent_workers=True" in result.verdict


def test_a_slow_start_of_persistent_workers_does_not_suggest_them():
    loader = make_loader(
        Items(int, 2),
        num_workers=1,
        worker_init_fn=lambda _: time.sleep(0.4),
        persistent_workers=True,
    )
    verdict = run_epochs(loader).verdict
    assert verdict.startswith("Worker start-up is the bottleneck")
    assert "persistent_workers=True" not in verdict


@pytest.mark.filterwarnings("ignore:shmloader:RuntimeWarning")
@pytest.mark.parametrize(("size", "advice"), [(8, "fewer Python objects"), (2 * MiB, "ring_bytes")])
def test_slow_sending_is_named_with_its_remedy(size, advice):
    batch = SlowToPickle(), torch.zeros(size, dtype=torch.uint8)
    loader = make_loader(Items(lambda _: batch, 20), None, num_workers=1, ring_bytes="1MiB")
    result = run_epochs(loader)
    assert result.verdict.startswith("Sending is the bottleneck")
    assert advice in result.verdict
    assert result.sending_seconds >= 0.95 > result.loading_seconds


def test_time_between_epochs_is_not_taken_for_training():
    loader = make_loader(Items(slow, 4), num_workers=1, persistent_workers=True)
    run_epochs(loader)
    time.sleep(0.5)
    share = run_epochs(loader).verdict.split("waits ")[1].split("%")[0]
    assert int(share) > 60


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
