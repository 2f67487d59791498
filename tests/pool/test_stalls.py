"""A worker that sticks is shown, with its stack, and is not disturbed by that."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
import warnings

import pytest
from support.data import Items
from support.fresh import Fresh, wait_for
from support.pinning import pretend_accelerator

from shmloader import make_loader


@pytest.fixture(params=[False, True], ids=["", "pin thread"])
def pin(request, monkeypatch):
    if request.param:
        pretend_accelerator(monkeypatch.setattr)
    return request.param


def nap_in_c(library):
    """usleep fails if any signal handler runs on its thread."""
    return library(None).usleep(2_500_000)


def spin_in_python():
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        sorted(str(number) for number in range(100))
    return 0


STUCK = {
    "without the GIL": (lambda: nap_in_c(ctypes.CDLL), "in nap_in_c"),
    "with the GIL": (lambda: nap_in_c(ctypes.PyDLL), "in nap_in_c"),
    "busy": (spin_in_python, "in spin_in_python"),
}


@pytest.mark.parametrize("name", STUCK)
def test_a_stall_warns_once_and_the_batch_still_comes(name, pin):
    stick, frame = STUCK[name]
    dataset = Items(lambda index: stick() if index == 3 else 0, 8)
    loader = make_loader(dataset, 2, num_workers=2, stall_warning=0.7, pin_memory=pin)
    with pytest.warns(RuntimeWarning) as caught:
        assert [batch.tolist() for batch in loader] == [[0, 0]] * 4
    [message] = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert "no batch has come for 0.7 seconds" in message
    assert "worker 1 (pid" in message
    assert "loading sample indices [2, 3]" in message
    assert frame in message
    assert "worker 0" not in message


@pytest.mark.parametrize(("ignored", "times"), [("", 1), ("shmloader", 0), ("another", 0)])
def test_a_stall_is_heard_when_all_warnings_are_ignored(ignored, times, capsys):
    loader = make_loader(Items(lambda _: time.sleep(0.5) or 1, 1), num_workers=1, stall_warning=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", ignored)
        list(loader)
    assert capsys.readouterr().err.count("no batch has come") == times
    assert sum(it.category is RuntimeWarning for it in caught) == (ignored == "another")


def test_a_stall_is_heard_and_not_raised_when_all_warnings_are_errors(capsys):
    loader = make_loader(Items(lambda _: time.sleep(0.5) or 1, 1), num_workers=1, stall_warning=0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(loader) == [1]
    assert "no batch has come" in capsys.readouterr().err


def test_none_turns_the_warning_off():
    loader = make_loader(
        Items(lambda _: time.sleep(0.5) or 1, 1), num_workers=1, stall_warning=None
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shmloader")
        assert list(loader) == [1]


def test_a_timeout_shows_a_lock_that_was_held_at_the_fork(pin):
    lock = threading.Lock()

    def take_the_lock(index):
        with lock:
            return index

    with lock:
        batches = iter(
            make_loader(Items(take_the_lock, 4), 2, num_workers=2, timeout=1, pin_memory=pin)
        )
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 1 seconds") as raised:
        next(batches)
    for worker in batches._workers:
        worker.kill()
    assert str(raised.value).count("in take_the_lock") == 2
    assert "[0, 1]" in str(raised.value)
    assert "[2, 3]" in str(raised.value)


@pytest.mark.needs("/proc")
def test_a_stopped_worker_is_said_to_be_and_the_epoch_survives_the_timeout():
    dataset = Items(lambda i: (i == 0 and os.kill(os.getpid(), signal.SIGSTOP)) or i, 3)
    batches = iter(make_loader(dataset, num_workers=1, timeout=1))
    with pytest.raises(RuntimeError, match="SIGSTOP or a debugger"):
        next(batches)
    os.kill(batches._workers[0].pid, signal.SIGCONT)
    assert list(batches) == [0, 1, 2]


def suspended_while_waiting(pin, limit):
    if pin:
        pretend_accelerator()
    warnings.filterwarnings("error", "shmloader")
    resumed = multiprocessing.RawValue("b")
    signal.signal(signal.SIGCONT, lambda *_: setattr(resumed, "value", 1))

    def load(index):
        if index == 1:
            print("loading")
            wait_for(lambda: resumed.value)
            time.sleep(0.3)  # So that the trainer wakes to an empty ring.
        return index

    return list(make_loader(Items(load, 3), None, num_workers=1, pin_memory=pin, **{limit: 3}))


@pytest.mark.parametrize(("pin", "limit"), [(False, "stall_warning"), (True, "timeout")])
def test_the_time_that_the_job_is_suspended_is_no_stall(pin, limit):
    with Fresh(suspended_while_waiting, pin, limit) as job:
        job.line("loading")
        time.sleep(0.3)
        os.killpg(job.process.pid, signal.SIGSTOP)
        time.sleep(3.5)
        os.killpg(job.process.pid, signal.SIGCONT)
        assert job.result() == [0, 1, 2]
