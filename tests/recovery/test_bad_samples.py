"""max_bad_samples and sample_timeout."""

import dataclasses
import functools
import multiprocessing
import os
import pickle
import random
import re
import signal
import time
import types

import numpy as np
import pytest
import torch
from support.data import Items, assert_same
from support.faults import Faults
from support.fresh import Fresh, wait_for
from support.pinning import pretend_accelerator
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, IterableDataset, Subset

from shmloader import RingContext, WorkerDiedError, make_loader, stats
from shmloader._indices import index_key, short_form


def always(tmp_path, fault, *indices):
    return Faults(tmp_path, {index: [fault] * 99 for index in indices})


class AtOnce(Items):
    """Returns a batch that is collated already."""

    def __getitems__(self, indices):
        return torch.tensor([self[index] for index in indices])


def loader_of(faults, kind=Items, length=12, batch_size=4, **options):
    collate = torch.as_tensor if batch_size else None
    options = {"num_workers": 2, "collate_fn": collate, "max_bad_samples": 2} | options
    return make_loader(kind(faults.at, length), batch_size, **options)


def lists(loader):
    return [torch.as_tensor(batch).tolist() for batch in loader]


CAUSES = {"raise": "ValueError: a corrupt file", "segfault": "SIGSEGV", "hang": "sample_timeout"}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Items, AtOnce])
@pytest.mark.parametrize("fault", CAUSES)
def test_a_bad_sample_is_replaced_and_logged_in_each_epoch(
    fault, kind, persistent, tmp_path, caplog
):
    faults = always(tmp_path, fault, 5, 11)
    timeout = 0.5 if fault == "hang" else None
    loader = loader_of(faults, kind, persistent_workers=persistent, sample_timeout=timeout)
    assert lists(loader) == [[0, 1, 2, 3], [4, 6, 6, 7], [8, 9, 10, 8]]
    loads = faults.loads(5)
    assert loads == (2 if fault == "raise" else 1) or kind is AtOnce
    # Another worker gets these indices now.
    loader.batch_sampler.sampler = range(11, -1, -1)
    assert lists(loader) == [[10, 10, 9, 8], [7, 6, 4, 4], [3, 2, 1, 0]]
    assert faults.loads(5) > loads
    bad = stats(loader).bad_samples
    assert {sample.index for sample in bad} == {5, 11}
    assert all(CAUSES[fault] in sample.cause for sample in bad)
    assert re.findall(r"index 5 is bad, and index (\d) stands in", caplog.text) == ["6", "4"]
    assert "2 bad samples, 4 times in all: 5, 11" in str(stats(loader))


@pytest.mark.parametrize("kind", [Items, AtOnce])
def test_a_passing_error_changes_no_batch_and_bans_no_sample(kind, tmp_path):
    def run(plan):
        faults = Faults(tmp_path, plan)
        dataset = types.SimpleNamespace(at=lambda index: random.random() + faults.at(index))
        loader = loader_of(dataset, kind, persistent_workers=True, max_bad_samples=1)
        return torch.manual_seed(0) and [lists(loader), lists(loader)], stats(loader).bad_samples

    assert run({1: ["raise"], 2: ["raise"], 9: [None, "raise"]}) == run({})


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_each_epoch_begins_afresh(fault, persistent, tmp_path):
    faults, shift = always(tmp_path, fault, 5), multiprocessing.RawValue("i")
    files = types.SimpleNamespace(at=lambda index: faults.at((index + shift.value) % 12))
    loader = loader_of(files, max_bad_samples=1, persistent_workers=persistent)
    for shift.value in range(4):
        assert set(torch.cat(list(loader)).tolist()) == set(range(12)) - {5}


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_lines_and_errors_name_the_inner_dataset(fault, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    both = ConcatDataset([range(4), Items(always(tmp_path, fault, 2).at, 4)])
    dataset, inner = Subset(both, [0, 6]), "(index 2 of the Items at dataset.dataset.datasets[1])"
    assert lists(make_loader(dataset, 2, num_workers=1, max_bad_samples=1)) == [[0, 0]]
    line = f"rank 3, loader of Subset with 2 samples: sample index 1 {inner} is bad, and index 0"
    assert line in caplog.text
    with pytest.raises((ValueError, WorkerDiedError), match=re.escape(f"index 1 {inner}")):
        list(make_loader(dataset, 2, num_workers=1))


@pytest.mark.parametrize("fault", ["raise", "kill"])
@pytest.mark.parametrize("batch_size", [1, None])
def test_a_batch_with_no_good_sample_takes_one_from_another(fault, batch_size, tmp_path):
    loader = loader_of(
        always(tmp_path, fault, 0, 1, 6), length=8, batch_size=batch_size, max_bad_samples=3
    )
    assert torch.tensor(lists(loader)).flatten().tolist() == [2, 2, 2, 3, 4, 5, 2, 7]


def test_a_stand_in_comes_from_the_samplers_own_indices(tmp_path):
    loader = loader_of(always(tmp_path, "raise", 9), batch_size=1, sampler=[7, 3, 9])
    assert lists(loader) == [[7], [3], [7]]


def test_a_dataset_with_no_good_sample_raises_its_own_error(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)index 0, .*max_bad_samples.*a corrupt file"):
        lists(loader_of(always(tmp_path, "raise", 0, 1), length=2, batch_size=1, max_bad_samples=9))


@pytest.mark.parametrize("options", [{}, {"pin_memory": True}], ids=str)
def test_past_the_budget_the_samples_own_error_comes_in_its_turn(options, tmp_path, monkeypatch):
    if options:
        pretend_accelerator(monkeypatch.setattr)
    faults = always(tmp_path, "raise", 1, 2, 5)

    def slow_at_first(index):
        time.sleep(0.2 * (index == 0))
        return faults.at(index)

    loader = make_loader(Items(slow_at_first, 12), 4, num_workers=2, max_bad_samples=2, **options)
    batches = iter(loader)
    assert next(batches).tolist() == [0, 3, 3, 3]
    with pytest.raises(
        ValueError, match=r"(?s)^Caught ValueError.*index 5, .*the 2 that max_bad_s"
    ):
        next(batches)
    assert next(batches).tolist() == [8, 9, 10, 11]
    assert [sample.index for sample in stats(loader).bad_samples] == [1, 2]


def test_a_crash_past_the_budget(tmp_path):
    with pytest.raises(WorkerDiedError, match="the 1 that max_bad_samples") as raised:
        lists(loader_of(always(tmp_path, "kill", 1, 2), max_bad_samples=1))
    assert raised.value.index == 2


def test_with_restarts_a_sample_is_bad_only_once_it_has_killed_twice(tmp_path):
    faults = Faults(tmp_path, {1: ["kill"], 5: ["kill"] * 9})
    loader = loader_of(faults, max_restarts=5)
    assert lists(loader)[:2] == [[0, 1, 2, 3], [4, 6, 6, 7]]
    assert ([sample.index for sample in stats(loader).bad_samples], faults.loads(5)) == ([5], 2)


def test_it_makes_no_difference_how_or_when_a_sample_is_found_bad(tmp_path):
    def run(fault):
        (folder := tmp_path / fault).mkdir()
        faults = always(folder, fault, 5)
        dataset = Items(lambda index: (random.random(), faults.at(index)), 24)
        loader = make_loader(dataset, 4, num_workers=2, max_bad_samples=1)
        return [(torch.manual_seed(0), list(loader))[1] for _ in range(2)]

    first, second = run("raise")
    assert_same([second, *run("kill")], [first] * 3)


def test_indices_of_other_kinds(tmp_path):
    faults = always(tmp_path, "raise", 2)
    by_list = Items(lambda indices: [faults.at(index) for index in indices], 6)
    sampler = BatchSampler(range(6), 2, False)
    loader = make_loader(by_list, None, sampler=sampler, num_workers=1, max_bad_samples=1)
    assert (lists(loader), stats(loader).bad_samples[0].index) == ([[0, 1], [0, 1], [4, 5]], (2, 3))
    subset = Subset(Items(faults.at, 6), [4, 2, 0])
    loader = make_loader(subset, 3, sampler=torch.arange(3), num_workers=1, max_bad_samples=1)
    assert (lists(loader), stats(loader).bad_samples[0].index) == ([[4, 0, 0]], 1)


def test_an_error_of_the_collate_or_of_no_one_sample_is_not_forgiven():
    class OnlyAlone(Items):
        def __getitems__(self, indices):
            [index] = indices
            return [index]

    with pytest.raises(ValueError, match=r"(?s)sample indices \[0, 1\].*unpack"):
        list(make_loader(OnlyAlone(int, 2), 2, num_workers=1, max_bad_samples=5))
    with pytest.raises(ZeroDivisionError):
        list(make_loader([1], num_workers=1, collate_fn=lambda _: 1 / 0, max_bad_samples=5))


class Stream(IterableDataset):
    def __init__(self, faults):
        self.faults = faults

    def __iter__(self):
        return map(self.faults.at, range(6))


def test_where_it_cannot_work_you_are_told(tmp_path):
    stream = Stream(Faults(tmp_path))
    with pytest.raises(ValueError, match="map-style"):
        make_loader(stream, num_workers=1, max_bad_samples=1)
    context = RingContext(max_bad_samples=1)
    with pytest.warns(RuntimeWarning, match="no effect on an IterableDataset"):
        assert len(list(DataLoader(stream, num_workers=1, multiprocessing_context=context))) == 6
    with pytest.warns(RuntimeWarning, match="no workers"):
        make_loader([1], max_bad_samples=1)


def test_a_sample_that_takes_too_long_is_a_death_with_its_stack(tmp_path):
    loader = loader_of(always(tmp_path, "hang", 6), max_bad_samples=0, sample_timeout=0.3)
    with pytest.raises(WorkerDiedError, match=r"(?s)sample_timeout.*in hang_for_ever") as raised:
        list(loader)
    assert (raised.value.worker, raised.value.exitcode, raised.value.index) == (1, -9, 6)
    assert "OOM" not in str(raised.value)


def test_a_stream_that_hangs_once_is_restarted(tmp_path):
    stream = Stream(Faults(tmp_path, {3: ["hang"]}))
    loader = make_loader(stream, 2, num_workers=1, sample_timeout=0.5, max_restarts=1)
    assert lists(loader) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("kind", [Items, AtOnce])
def test_the_limit_is_for_each_sample_and_not_for_a_batch_a_collate_or_a_wait(kind):
    def slowly(value):
        time.sleep(0.2 if type(value) is int else 1.2)
        return value

    loader = make_loader(kind(slowly, 6), 6, num_workers=1, collate_fn=slowly, sample_timeout=1)
    assert lists(loader) == [list(range(6))]


def wait_to_be_stopped(index):
    print("worker", os.getpid())
    for _ in range(10):
        time.sleep(0.03)
    return index


def suspended_job():
    return list(make_loader(Items(wait_to_be_stopped, 1), None, num_workers=1, sample_timeout=1))


def test_a_suspended_job_does_not_count():
    with Fresh(suspended_job) as job:
        job.line("worker")
        os.killpg(job.process.pid, signal.SIGSTOP)
        time.sleep(2)
        os.killpg(job.process.pid, signal.SIGCONT)
        assert job.result() == [0]


class Key:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("fault", ["raise", "kill"])
def test_an_index_may_be_any_object(fault, tmp_path):
    faults = Faults(tmp_path, {5: [fault] * 9})
    dataset = Items(lambda index: faults.at(index["key"].number), 60)
    keys = [{"key": Key(number)} for number in range(60)]
    loader = make_loader(dataset, 2, sampler=keys, num_workers=1, max_bad_samples=1)
    assert torch.cat(list(loader)).tolist() == [4 if n == 5 else n for n in range(60)]
    assert faults.loads(5) == (2 if fault == "raise" else 1)


def test_getitems_keeps_its_kind_of_indices_and_survives_a_passing_error(tmp_path):
    faults = Faults(tmp_path, {1: ["raise"], 6: ["raise"] * 9})

    class Vectorised(Items):
        def __getitems__(self, indices):
            return [faults.at(index) for index in (indices // 1).tolist()]

    batches = list(np.arange(8).reshape(2, 4))
    loader = make_loader(
        Vectorised(int, 8), batch_sampler=batches, num_workers=1, max_bad_samples=1
    )
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3, 4, 5, 7, 7]


class Frame:
    def __init__(self, video, number):
        self.video, self.number = video, number


def test_indices_that_lead_to_each_other_have_keys_of_their_own_and_a_short_form():
    video = types.SimpleNamespace()
    video.frames = [Frame(video, number) for number in range(300)]
    first, second = map(index_key, video.frames[:2])
    assert first != second and first == index_key(pickle.loads(pickle.dumps(video.frames[0])))
    assert len(repr(first)) < 100 * len(video.frames) and len(short_form(video.frames[0])) < 100


class Id(Key):
    def __eq__(self, other):
        return self.number == other.number

    def __hash__(self):
        return self.number


@dataclasses.dataclass(frozen=True)
class Clip:
    video: Key


@pytest.mark.parametrize("make", [lambda n: {"id": Id(n), "flip": 1}, lambda n: Clip(Key(n))])
def test_a_key_depends_on_no_address(make):
    keys = [index_key(make(number)) for number in range(50)]
    assert len(set(keys)) == 50
    assert pickle.loads(pickle.dumps(keys)) == [index_key(make(number)) for number in range(50)]


class Opened(Key):
    @functools.cached_property
    def rate(self):
        return 30


def test_a_key_is_the_index_if_it_can_be_and_ignores_what_a_sample_has_cached():
    assert index_key(Clip(Id(1))) == Clip(Id(1))
    assert index_key(Clip(torch.tensor(1))) == index_key(Clip(torch.tensor(1)))
    used = Clip(Opened(1))
    assert used.video.rate and index_key(used) == index_key(Clip(Opened(1)))


def test_storage_that_often_fails_once_costs_few_reads_and_no_sample(tmp_path):
    faults = Faults(tmp_path, {index: ["raise"] * (index % 8 == 3) for index in range(64)})
    loader = make_loader(Items(faults.at, 64), 64, num_workers=1, max_bad_samples=1)
    assert lists(loader) == [list(range(64))] and not stats(loader).bad_samples
    assert max(map(faults.loads, range(64))) == 2


class FailsOnlyWhole(Items):
    def __getitems__(self, indices):
        return [self.make(0) if len(indices) == 4 else None, *indices][1:]


def test_a_call_for_many_samples_that_fails_several_times_and_then_works(tmp_path):
    dataset = FailsOnlyWhole(Faults(tmp_path, {0: ["raise"] * 3}).at, 4)
    assert lists(make_loader(dataset, 4, num_workers=1, max_bad_samples=1)) == [[0, 1, 2, 3]]


def test_a_batch_that_nobody_will_get_takes_nothing_from_the_budget(tmp_path):
    go_on = tmp_path / "go on"
    faults = Faults(tmp_path, {0: ["raise", "raise"], 5: ["kill"]})

    def load(index):
        if index == 5:
            wait_for(go_on.exists)
        return faults.at(index)

    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = make_loader(Items(load, 8), 4, max_bad_samples=1, **options)
    assert next(iter(loader)).tolist() == [1, 1, 2, 3]
    go_on.touch()
    assert lists(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
