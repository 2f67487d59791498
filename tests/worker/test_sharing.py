"""With a seed, any free worker takes the next batch, and idle workers share a batch's samples."""

import itertools
import multiprocessing
import os
import threading
import time

import pytest
import torch
from support.data import Items, MiB, assert_same
from support.draws import Draws, Mixup, epochs, seeded
from support.faults import Faults
from support.fresh import wait_for
from support.pinning import pretend_accelerator
from torch.utils.data import get_worker_info

from shmloader import WorkerDiedError, make_loader, stats

SLOW = 0.01
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.usefixtures("forked")


@pytest.fixture
def forked():
    usual = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(usual, force=True)


class Counts:
    """How often each sample has been loaded."""

    def __init__(self, length):
        self.loads = FORK.RawArray("i", length)

    def note(self, index):
        self.loads[index] += 1
        return index

    def total(self):
        return sum(self.loads)


def worker_id(index):
    return get_worker_info().id


def together(parties, make=int):
    """Each sample waits until so many are being loaded at once."""
    barrier = FORK.Barrier(parties)
    return lambda index: (barrier.wait(30), make(index))[1]


def test_four_workers_load_one_batch_at_once():
    loader = make_loader(Items(together(4, worker_id), 12), 4, num_workers=4, seed=0)
    assert [sorted(batch.tolist()) for batch in itertools.islice(loader, 1)] == [[0, 1, 2, 3]]


def test_idle_workers_help_with_a_slow_batch_among_quick_ones():
    meet = together(3)

    def load(index):
        time.sleep(0.0005)
        return meet(index) if index // 3 == 20 else index

    loader = make_loader(Items(load, 90), 3, num_workers=3, seed=0)
    assert torch.cat(list(loader)).tolist() == list(range(90))


class AtOnce(Items):
    def __getitems__(self, indices):
        return [(self[index], len(indices), worker_id(index)) for index in indices]


def test_a_free_worker_takes_the_batches_behind_a_stuck_one_while_the_trainer_is_away():
    counts = Counts(8)

    def load(index):
        if index == 0:
            wait_for(lambda: counts.total() == 6)
        return counts.note(index)

    batches = iter(make_loader(AtOnce(load, 8), 2, num_workers=2, prefetch_factor=2, seed=0))
    wait_for(lambda: counts.total() == 8)
    _, lengths, workers = map(torch.cat, zip(*batches, strict=True))
    assert set(lengths.tolist()) == {2}
    assert workers.tolist() in ([0] * 2 + [1] * 6, [1] * 2 + [0] * 6)


def test_cheap_samples_are_not_split():
    loader = make_loader(Items(worker_id, 1600), 8, num_workers=3, seed=0)
    # The first batch is, as nothing is known yet. So is one whose worker has lost its core.
    assert sum(len(set(batch.tolist())) > 1 for batch in loader) < 50


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 5},
        {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1},
        {"num_workers": 3, "max_restarts": 1, "max_bad_samples": 1, "sample_timeout": 60},
        {"num_workers": 3, "ring_bytes": "8KiB"},
        {"num_workers": 3, "pin_memory": True},
        {"num_workers": 3, "device": "cpu"},
    ],
    ids=str,
)
def test_shared_batches_are_those_of_no_workers(settings, monkeypatch):
    pretend_accelerator(monkeypatch.setattr)
    loader = seeded(Draws(seconds=SLOW), 8, collate_fn=Mixup(), **settings)
    assert epochs(loader) == epochs(seeded(batch_size=8, collate_fn=Mixup()))
    found = stats(loader)
    assert found.batches == found.steps == 6 and found.io_seconds > 44 * SLOW * 0.8


def test_each_sample_is_loaded_once_and_large_ones_arrive_whole():
    counts, meet = Counts(12), together(3)

    def load(index):
        if index < 3:
            meet(index)
        time.sleep(SLOW)
        return {"index": counts.note(index), "image": torch.rand(MiB // 4)[5:].unsqueeze(0)}

    got = list(make_loader(Items(load, 12), 6, num_workers=3, seed=0))
    assert list(counts.loads) == [1] * 12
    meet = int
    assert_same(got, list(make_loader(Items(load, 12), 6, seed=0)))


class Handle:
    def __init__(self, index):
        self.index, self.pid = index, os.getpid()


def test_a_sample_that_cannot_travel_is_loaded_where_it_is_collated():
    def collate(samples):
        assert {sample.pid for sample in samples} == {os.getpid()}
        return [sample.index for sample in samples]

    counts = Counts(64)
    dataset = Items(lambda index: time.sleep(SLOW) or Handle(counts.note(index)), 64)
    loader = make_loader(dataset, 8, collate_fn=collate, num_workers=3, seed=0)
    assert list(itertools.chain(*loader)) == list(range(64))
    assert counts.total() <= 64 + 3 * 8


def test_a_task_too_large_for_the_board():
    names = [str(number) * 9000 for number in range(1, 9)]
    loader = make_loader(Items(len, 8), batch_sampler=[names, ["a"], names], num_workers=2, seed=0)
    assert [batch.tolist() for batch in loader] == [[9000] * 8, [1], [9000] * 8]


def test_errors_come_in_their_turn_and_name_the_first_sample_that_failed(tmp_path):
    faults = Faults(tmp_path, {index: ["raise"] for index in (2, 3, 13)})
    loader = seeded(Draws(24, SLOW, faults.at), 6, shuffle=False, num_workers=4)
    batches = iter(loader)
    with pytest.raises(ValueError, match=r"(?s)loading sample index 2:.*in refuse.*a corrupt file"):
        next(batches)
    assert next(batches)[0].tolist() == list(range(6, 12))
    with pytest.raises(ValueError, match="sample index 13:"):
        next(batches)
    assert next(batches)[0].tolist() == list(range(18, 24))
    assert faults.loads(2) == faults.loads(13) == 1


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_loop_that_catches_every_error_gets_them_all(prefetch):
    dataset = Items(lambda index: 1 / 0, 40)
    batches = iter(make_loader(dataset, 2, num_workers=2, prefetch_factor=prefetch, seed=0))
    for _ in range(20):
        with pytest.raises(ZeroDivisionError):
            next(batches)
    assert next(batches, None) is None


def test_an_error_in_worker_init_fn_comes_as_on_stock():
    with pytest.raises(ZeroDivisionError):
        list(seeded(num_workers=2, worker_init_fn=lambda _: 1 / 0))


def test_a_death_and_a_stall_name_their_sample(tmp_path):
    dataset = Draws(24, SLOW, Faults(tmp_path, {9: ["segfault", "hang"]}).at)
    with pytest.raises(WorkerDiedError, match=r"SIGSEGV while loading .* at index 9") as death:
        list(seeded(dataset, 6, shuffle=False, num_workers=3))
    assert death.value.index == 9
    batches = iter(seeded(dataset, 6, shuffle=False, num_workers=3, timeout=3))
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*at index 9.*hang_for_ever"):
        list(batches)
    for worker in batches._workers:
        worker.kill()


@pytest.mark.parametrize("fault", ["raise", "segfault", "hang"])
def test_bad_samples_get_the_stand_ins_of_a_single_worker(fault, tmp_path):
    def run(workers):
        faults = Faults(tmp_path, {index: [fault] * 99 for index in (1, 14)})
        options = {"max_bad_samples": 2, "sample_timeout": 1 if fault == "hang" else None}
        loader = seeded(
            Draws(24, SLOW, faults.at), 6, shuffle=False, num_workers=workers, **options
        )
        return epochs(loader, 1)[0], [bad.index for bad in stats(loader).bad_samples]

    batches, bad = run(4)
    assert (batches, bad) == run(1)
    assert (batches[0][0], bad) == ([0, 2, 2, 3, 4, 5], [1, 14])


def test_a_break_leaves_nothing_of_its_epoch_to_the_next():
    def run(**options):
        loader = seeded(Draws(48, SLOW / 4), 8, **options)
        return [list(itertools.islice(loader, count)) for count in (1, 2, 1, None)]

    assert_same(run(num_workers=4, persistent_workers=True), run())


def ahead(size, **options):
    """How many batches a trainer that never waits finds loaded."""
    counts = Counts(64)

    def load(index):
        time.sleep(SLOW)
        return torch.zeros(size + counts.note(index) * 0, dtype=torch.uint8)

    batches = iter(make_loader(Items(load, 64), 4, num_workers=4, seed=0, **options))
    wait_for(lambda: counts.total() >= 8)
    time.sleep(0.5)  # For the first batch to be collated.
    next(batches)
    seen = 0
    while seen != (seen := counts.total()):
        time.sleep(0.5)
    return seen // 4 - 1


def test_few_large_batches_are_loaded_ahead_unless_a_prefetch_factor_is_given():
    assert 2 <= ahead(3 * MiB) < 8
    assert ahead(3 * MiB, prefetch_factor=2) == ahead(1) == 8


def test_a_trainer_that_waits_gets_as_many_batches_ahead_as_on_stock():
    counts = Counts(12)

    def load(index):
        if index == 1:
            wait_for(lambda: counts.total() == 8)
        return torch.zeros(12 * MiB, dtype=torch.uint8), counts.note(index)

    loader = make_loader(AtOnce(load, 12), 1, num_workers=4, seed=0)
    assert [batch[0][1].item() for batch in loader] == list(range(12))


def test_an_error_in_one_workers_set_up_is_not_lost():
    def set_up(worker):
        return 1 / worker

    with pytest.raises(ZeroDivisionError):
        list(seeded(Draws(2, 1), num_workers=2, worker_init_fn=set_up))


def test_a_successor_is_given_no_task_of_an_epoch_that_the_loop_has_left():
    release, stuck = FORK.Event(), FORK.RawValue("i", -1)

    def visit(index):
        if index == 1 and not release.is_set():
            stuck.value = worker_id(index)
            release.wait(30)

    options = {"shuffle": False, "persistent_workers": True, "max_restarts": 1}
    loader = seeded(Draws(6, visit=visit), 1, num_workers=2, prefetch_factor=2, **options)
    next(batches := iter(loader))
    wait_for(lambda: stuck.value >= 0)

    def kill_the_other_once_it_has_begun_the_next_epoch():
        time.sleep(0.5)
        batches._workers[1 - stuck.value].kill()
        time.sleep(0.5)
        release.set()

    (killer := threading.Thread(target=kill_the_other_once_it_has_begun_the_next_epoch)).start()
    got = epochs(loader, 1)
    killer.join()
    assert got == epochs(seeded(Draws(6), 1, shuffle=False))[1:]
