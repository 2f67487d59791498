"""Ctrl-C in a notebook, where old tracebacks keep the interrupted iterators alive."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
from support import procfs
from support.data import Items, Patterns
from support.fresh import run_fresh, wait_for
from support.pinning import pretend_accelerator

from shmloader import ShmLoaderError, make_loader

DATASET = Patterns(64)


def like_a_notebook():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()


def ctrl_c(target):
    workers = multiprocessing.active_children()
    counts = {w: w.handle.endpoint.status().interrupts for w in workers}
    try:
        if target == "group":
            os.killpg(0, signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.SIGINT)
        while True:
            time.sleep(0.01)
    finally:
        if target == "group":
            wait_for(
                lambda: all(w.handle.endpoint.status().interrupts > counts[w] for w in workers)
            )
        time.sleep(0.01)  # No person is quicker.


class Sampler:
    """Calls `hook` inside next(), once both workers have answered."""

    def __init__(self, hook):
        self.hook = hook

    def __iter__(self):
        for index in range(len(DATASET)):
            if index == 28 and self.hook:
                self.hook()
            yield index


def progress_bar(iterable):
    yield from iterable


def pile_up(place, target, pin):
    like_a_notebook()
    if pin:
        pretend_accelerator()
    sampler = Sampler((lambda: ctrl_c(target)) if place == "next" else None)
    loader = make_loader(DATASET, 4, sampler=sampler, num_workers=2, pin_memory=pin)

    def cell():
        bar = progress_bar(enumerate(loader))
        for step, batch in bar:
            del batch
            if step == 3:
                ctrl_c(target)

    tracebacks, footprints = [], []
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt) as raised:
            cell()
        tracebacks.append(raised.value)
        if (place, target) == ("body", "trainer"):
            sys.last_value = raised.value
        assert len(multiprocessing.active_children()) == 2
        footprints.append((threading.active_count(), len(procfs.segment_files())))
    assert footprints == footprints[:1] * 4
    sampler.hook = None
    DATASET.check_epoch(loader)
    assert not multiprocessing.active_children()
    assert threading.active_count() == 1
    # A traceback's frames hold the loop's last batch, and the one that next() was returning.
    assert len(procfs.segment_mappings()) <= (0 if pin else 2 * len(tracebacks))
    return True


@pytest.mark.parametrize(
    ("place", "target", "pin"),
    [
        ("next", "group", False),
        ("next", "trainer", True),
        ("body", "group", True),
        ("body", "trainer", False),
    ],
)
def test_at_most_one_interrupted_iterator_stays_behind(place, target, pin):
    assert run_fresh(pile_up, place, target, pin)


def interrupted_inside_iter():
    like_a_notebook()
    loader, tracebacks = make_loader(DATASET, num_workers=2), []
    start = multiprocessing.process.BaseProcess.start

    def start_then_interrupt(process):
        start(process)
        raise KeyboardInterrupt

    multiprocessing.process.BaseProcess.start = start_then_interrupt
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt) as raised:
            iter(loader)
        tracebacks.append(raised.value)
    return len(multiprocessing.active_children())


def test_iterators_that_were_interrupted_while_starting_do_not_pile_up():
    assert run_fresh(interrupted_inside_iter) == 1


class Ranked:
    """Orders the samples by running a loader of its own, as hard-example mining does."""

    def __iter__(self):
        yield from sorted(make_loader(range(6), None, num_workers=1), reverse=True)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_that_a_sampler_runs_leaves_the_starting_iterator_alone(persistent):
    loader = make_loader(
        range(6), None, sampler=Ranked(), num_workers=1, persistent_workers=persistent
    )
    assert [list(loader), list(loader)] == [[5, 4, 3, 2, 1, 0]] * 2


def interrupted(loader, target="group"):
    batches = iter(loader)
    first = [next(batches), next(batches)]
    with pytest.raises(KeyboardInterrupt):
        ctrl_c(target)
    return batches, first


def used_after_its_end():
    like_a_notebook()
    loader = make_loader(DATASET, 4, num_workers=2)
    batches, first = interrupted(loader)
    DATASET.check_epoch(loader)
    for _ in range(2):
        with pytest.raises(ShmLoaderError, match="Ctrl-C interrupted it"):
            next(batches)
    return [DATASET.check(batch) for batch in first]


def test_an_ended_iterator_says_so_and_its_batches_stay_right():
    assert run_fresh(used_after_its_end) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def interrupted_in_a_wait_and_resumed():
    like_a_notebook()
    go_on = multiprocessing.Event()

    def load(index):
        if index == 1 and not go_on.is_set():
            wait_for(lambda: waiting.value)
            time.sleep(0.3)
            os.kill(os.getppid(), signal.SIGINT)
            go_on.wait(60)
        return index

    waiting = multiprocessing.RawValue("b")
    loader = make_loader(Items(load, 6), None, num_workers=1)
    batches = iter(loader)
    seen = [next(batches)]
    with pytest.raises(KeyboardInterrupt):
        waiting.value = 1
        next(batches)
    go_on.set()
    seen.append(next(batches))
    return list(loader), seen + list(batches)


def test_an_iterator_that_is_resumed_after_an_interrupted_wait_is_healthy():
    assert run_fresh(interrupted_in_a_wait_and_resumed) == (list(range(6)),) * 2


def survivors():
    like_a_notebook()
    loader, other = (make_loader(DATASET, 4, num_workers=2) for _ in range(2))

    batches, first = interrupted(loader)
    DATASET.check_epoch(other)  # As when a program validates before it resumes.
    first.append(next(batches))
    DATASET.check_epoch(loader)
    DATASET.check_epoch([*first, *batches])

    healthy = [iter(loader) for _ in range(3)]
    for batches in healthy:
        DATASET.check_epoch(batches)

    persistent = make_loader(DATASET, 4, num_workers=2, persistent_workers=True)
    for _ in range(3):
        batches, first = interrupted(persistent)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c("group")
    DATASET.check_epoch(other)
    DATASET.check_epoch([*first, *batches])

    batches, first = interrupted(loader)
    signal.signal(signal.SIGINT, lambda *_: None)
    DATASET.check_epoch(loader)
    DATASET.check_epoch([*first, *batches])
    return True


def test_resumed_healthy_and_persistent_iterators_are_left_alone():
    assert run_fresh(survivors)


def a_new_loader_each_time():
    like_a_notebook()
    kept = [interrupted(make_loader(DATASET, 4, num_workers=2)) for _ in range(5)]
    return len(kept), len(multiprocessing.active_children())


def test_a_cell_that_makes_its_own_loader_leaves_two_iterators_at_most():
    assert run_fresh(a_new_loader_each_time) == (5, 4)
