"""stats(loader, since=earlier), and the scalars that a logger takes."""

import copy
import dataclasses
import multiprocessing
import pickle
import time
import types
from dataclasses import replace

import pytest
from support.data import Items, Patterns
from support.faults import Faults
from support.timings import recorded
from torch.utils.data import DataLoader

from shmloader import RingContext, Stats, make_loader, stats
from shmloader._slowest import Note, slowest_of, worth_keeping
from shmloader._stats import BadSample
from shmloader._stats.history import Record
from shmloader._stats.host import Host
from shmloader._stats.summary import advise

LOADERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
PEAKS = {"segment_bytes", "high_water_bytes", "worker_bytes"}


def epoch(loader, since=None):
    for _ in loader:
        pass
    return stats(loader, since=since)


def after(record, **job):
    """`record` with one more epoch, and the moment at which that began."""
    more = recorded(**job).record
    began = sum(record.tasks[-1]) + 1 if record.tasks else 0
    watch = types.SimpleNamespace(
        arguments=more.arguments,
        made_at=began,
        totals=lambda: more.totals,
        notes=lambda: [note._replace(ended_at=note.ended_at + began) for note in more.notes],
        steps=more.steps,
        tasks=lambda: [(start + began, seconds) for start, seconds in more.tasks],
        worker_cores=(),
        prefix="",
    )
    return record.plus(watch), began - 0.5


def verdict(record):
    return advise(replace(recorded(), record=record), Host(2, None))


def test_storage_that_slows_after_many_healthy_epochs_shows_in_a_window():
    healthy = Record()
    for _ in range(21):
        healthy, _ = after(healthy, io=0.035, step=0.02)
    record, moment = after(healthy, io=2.5 * 0.035, step=0.02)
    assert "keeps up" in verdict(record).text
    window = verdict(record.since(moment, healthy.totals))
    assert window == verdict(recorded(io=2.5 * 0.035, step=0.02).record)
    assert window.bottleneck == "io" and "waits 55%" in window.text


def test_an_earlier_straggler_is_not_blamed_in_a_window():
    cold, _ = after(Record(), io=[5] + 99 * [0.04])
    record, moment = after(cold, io=0.04)
    assert verdict(record).bottleneck == "straggler"
    assert verdict(record.since(moment, cold.totals)).bottleneck == "io"


def test_the_verdict_goes_by_the_latest_settings_also_in_a_window():
    first, _ = after(Record(), workers=0, io=0.01)
    second, moment = after(first, workers=0, io=[5] + 99 * [0.01])
    record, _ = after(second, workers=2, io=0.01, step=0.05)
    assert verdict(first).bottleneck == "io"
    assert verdict(record).bottleneck == "training"
    window = record.since(moment, first.totals)
    assert (verdict(window).bottleneck, window.totals["batches"]) == ("training", 200)


@pytest.mark.parametrize("options", LOADERS, ids=str)
def test_windows_add_up_to_the_whole(options):
    loader = make_loader(Patterns(6), **options)
    windows = [stats(loader)]
    for _ in range(10):  # More iterators than the history keeps apart.
        windows.append(epoch(loader, since=windows[-1]))
    assert [window.steps for window in windows] == [0] + 10 * [6]
    whole = stats(loader).scalars()
    for name in ("batches", "bytes", "step_seconds", "sampler_seconds", "wait_seconds"):
        assert sum(it.scalars()[name] for it in windows) == pytest.approx(whole[name])


@pytest.mark.parametrize("options", LOADERS, ids=str)
def test_a_window_inside_an_epoch(options):
    loader = make_loader(Items(lambda index: time.sleep(0.01) or index, 24), **options)
    batches = iter(loader)
    for _ in range(4):
        next(batches)
    began, earlier = time.perf_counter(), stats(loader)
    for _ in range(16):
        time.sleep(0.002)
        next(batches)
    window = stats(loader, since=earlier)
    assert window.steps == 16 and window.step_seconds >= 0.032 and window.bottleneck
    assert window.batch_wait_seconds <= time.perf_counter() - began
    assert not {sample.index for sample in window.slowest_samples} & {0, 1, 2, 3}


@pytest.mark.parametrize("options", LOADERS, ids=str)
def test_a_cold_first_epoch_hides_no_later_slow_sample(options):
    is_cold = multiprocessing.RawValue("b", 1)
    dataset = Items(lambda i: time.sleep(0.05 if is_cold.value else 0.02 * (i == 3)) or i, 20)
    cold = epoch(loader := make_loader(dataset, **options))
    is_cold.value, dataset.length = 0, 6
    began = time.perf_counter()
    window = {it.index: it.seconds for it in epoch(loader, since=cold).slowest_samples}
    assert 0.02 <= window[3] <= time.perf_counter() - began and set(window) <= set(range(6))
    assert [it.seconds >= 0.05 for it in stats(loader).slowest_samples] == 8 * [True]


def test_few_notes_are_kept_and_they_give_the_slowest_since_any_moment():
    notes = [Note(number, number * 7919 % 4001, str(number % 500)) for number in range(4000)]
    kept = worth_keeping(notes)
    assert len(kept) <= 256
    for moment in range(0, 4000, 37):
        assert slowest_of(it for it in kept if it.ended_at >= moment) == slowest_of(notes[moment:])
    falling = [Note(number, 4000 - number, str(number)) for number in range(4000)]
    assert len(kept := worth_keeping(falling)) <= 256 and slowest_of(kept) == falling[:8]


def test_restarts_and_bad_samples_are_in_their_own_window(tmp_path):
    faults = Faults(tmp_path, {1: ["kill"], 5: 9 * ["raise"]})
    dataset = Items(faults.at, 4)
    loader = make_loader(dataset, 2, num_workers=1, max_restarts=1, max_bad_samples=1)
    first = epoch(loader)
    dataset.length = 8
    second = epoch(loader, since=first)
    dataset.length = 4
    third = epoch(loader, since=second)
    assert [it.restarts for it in (first, second, third)] == [1, 0, 0]
    assert [[bad.index for bad in it.bad_samples] for it in (first, second, third)] == [[], [5], []]
    assert [it.scalars()["lost_seconds"] > 0 for it in (first, second, third)] == [1, 0, 0]


def test_an_empty_window():
    earlier = epoch(loader := make_loader(Patterns(3), num_workers=1))
    window = stats(loader, since=earlier)
    assert window.verdict == "No batch has been received since then."
    assert {name for name, value in window.scalars().items() if value} <= PEAKS


def test_a_window_that_begins_before_a_loader_with_a_shared_context_has_run():
    context = RingContext()
    other, loader = (
        DataLoader(Patterns(n), num_workers=1, multiprocessing_context=context) for n in (5, 2)
    )
    epoch(other)
    assert epoch(loader, since=stats(loader)).batches == 2


def test_a_window_of_a_loader_whose_copy_runs_or_that_is_wrapped():
    loader = make_loader(Patterns(3), num_workers=1)
    context = loader.multiprocessing_context
    epoch(rebuilt := DataLoader(loader.dataset, num_workers=1, multiprocessing_context=context))
    earlier = stats(loader)
    epoch(rebuilt)
    assert stats(types.SimpleNamespace(base_dataloader=loader), since=earlier).batches == 3


def test_a_stats_is_small_and_serves_as_since_after_pickling():
    loader, sizes = make_loader(range(600)), []
    for _ in range(20):
        sizes.append(len(stored := pickle.dumps(epoch(loader))))
    assert max(sizes) < 3000 and b"shmloader._stats.counters" not in stored
    assert type(earlier := pickle.loads(stored)) is Stats
    assert epoch(loader, since=earlier).steps == 600
    assert stats(loader, since=copy.deepcopy(earlier)).steps == 600


@pytest.mark.parametrize("make", [make_loader, DataLoader])
def test_a_wrong_since_is_refused(make):
    earlier = epoch(loader := make(range(3), num_workers=1))
    for wrong in (0, {}, earlier.scalars(), loader):
        with pytest.raises(TypeError, match=f"result of stats.*a {type(wrong).__name__}"):
            stats(loader, since=wrong)
    for other in (make(range(3), num_workers=1), copy.deepcopy(loader)):
        with pytest.raises(ValueError, match="Stats of another loader"):
            stats(other, since=earlier)
    for made in (Stats(transport="ring"), replace(earlier, steps=0)):
        with pytest.raises(ValueError, match="as it was returned"):
            stats(loader, since=made)
    assert stats(loader, since=earlier).steps == 0


def test_scalars():
    times = {"step_seconds": 6, "batch_wait_seconds": 2, "sampler_seconds": 1, "startup_seconds": 1}
    assert Stats(transport="ring", **times).scalars()["wait_fraction"] == 0.4
    result = epoch(make_loader(Patterns(3), num_workers=1))
    scalars, off_the_ring = result.scalars(), stats(DataLoader([0])).scalars()
    assert {type(value) for value in [*scalars.values(), *off_the_ring.values()]} == {float}
    assert list(scalars) == list(off_the_ring) and not any(off_the_ring.values())
    numbers = {k: v for k, v in dataclasses.asdict(result).items() if type(v) in (int, float)}
    assert numbers.items() <= scalars.items() and scalars["batches"] == 3


def test_an_index_that_was_replaced_in_several_epochs_is_shown_once():
    bad = tuple(BadSample(index, "corrupt") for index in (5, 11, 5))
    assert "2 bad samples, 3 times in all: 5, 11\n" in str(Stats(transport="ring", bad_samples=bad))
