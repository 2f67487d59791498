import faulthandler
import os
import signal
import threading
import time

import pytest
from support.data import Items, MiB, Patterns
from support.faults import Faults

from portable.jobs import IS_WINDOWS, SPAWN, hold_the_gil, job, press_ctrl_c, wait_until_gone
from shmloader import WorkerDiedError, make_loader, stats


def crash_at_3(index):
    if index == 3:
        faulthandler._read_null()
    return index


def test_a_crash_names_its_cause_its_sample_and_its_stack():
    with pytest.raises(WorkerDiedError) as caught:
        list(make_loader(Items(crash_at_3, 8), 2, num_workers=1, **SPAWN))
    cause = "an access violation (0xC0000005)" if IS_WINDOWS else "SIGSEGV"
    assert f"was killed by {cause} while loading" in str(caught.value)
    assert " in crash_at_3" in str(caught.value) and "spawn_main" not in str(caught.value)
    assert caught.value.index == 3
    assert caught.value.exitcode == (0xC0000005 if IS_WINDOWS else -signal.SIGSEGV)


def stuck_from_2_on(index):
    if index == 2:
        time.sleep(600)
    if index == 3:
        hold_the_gil()
    return index


def test_a_stall_shows_each_stack_even_if_the_gil_is_held():
    batches = iter(make_loader(Items(stuck_from_2_on, 4), num_workers=2, **SPAWN))
    next(batches), next(batches)
    supervisor = batches._shmloader_driver._supervisor
    supervisor._timeout = 1  # From the start, it would count the workers' imports too.
    with pytest.raises(RuntimeError, match="timed out after 1 seconds") as caught:
        next(batches)
    assert str(caught.value).count(" in stuck_from_2_on") == 2
    assert " in hold_the_gil" in str(caught.value) and "fatal" not in str(caught.value)
    pids = [worker.pid for worker in batches._workers]
    batches._shutdown_workers()
    wait_until_gone(pids)


def test_dead_and_stuck_workers_are_replaced(tmp_path):
    faults = Faults(tmp_path, {2: ["exit"], 4: ["hang"], 6: ["raise"] * 3})
    options = {"max_restarts": 2, "max_bad_samples": 1, "sample_timeout": 2}
    loader = make_loader(Items(faults.at, 8), 2, num_workers=1, **options, **SPAWN)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5], [7, 7]]
    assert stats(loader).restarts == 2
    assert [bad.index for bad in stats(loader).bad_samples] == [6]


class DiesWhenUnpickled(Patterns):
    def __setstate__(self, state):
        os._exit(7)


def test_a_death_at_the_start_is_an_error_however_large_the_dataset():
    dataset = DiesWhenUnpickled(4)
    first = {"worker_init_fn": dataset.check, "collate_fn": Items(b"x" * 4 * MiB, 1).__len__}
    with pytest.raises(WorkerDiedError, match="exited with code 7 during start-up"):
        list(make_loader(dataset, num_workers=1, **first, **SPAWN))


def test_a_dataset_that_cannot_be_pickled_is_named():
    dataset = Patterns(4)
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"dataset\.lock"):
        iter(make_loader(dataset, num_workers=1, **SPAWN))


def train_with_stuck_workers():
    batches = iter(make_loader(Items(stuck_from_2_on, 4), num_workers=2, **SPAWN))
    next(batches), next(batches)
    starting = iter(make_loader(range(4), num_workers=1, **SPAWN))
    print("workers", *(worker.pid for worker in batches._workers + starting._workers))
    time.sleep(600)


def test_no_worker_outlives_a_trainer_that_is_killed(tmp_path):
    with job(tmp_path, train_with_stuck_workers) as (trainer, line):
        pids = list(map(int, line("workers").split()))
        trainer.kill()
        wait_until_gone(pids)


def slowly(index):
    time.sleep(0.5)
    return index


def train_through_ctrl_c():
    """One comes as the workers start, and one while they load."""
    batches, seen, caught = iter(make_loader(Items(slowly, 8), num_workers=2, **SPAWN)), [], 0
    while len(seen) < 8:
        try:
            if (len(seen), caught) in ((0, 0), (4, 1)):
                threading.Timer(0.1, press_ctrl_c).start()
            seen.append(int(next(batches)))
        except KeyboardInterrupt:
            caught += 1
    signalled = [worker.handle.endpoint.status().interrupts > 0 for worker in batches._workers]
    print("result", seen, caught, signalled)


def test_ctrl_c_interrupts_the_trainer_and_the_epoch_can_go_on(tmp_path):
    with job(tmp_path, train_through_ctrl_c) as (trainer, line):
        assert line("result") == f"{list(range(8))} 2 [True, True]"
        assert trainer.wait(60) == 0
