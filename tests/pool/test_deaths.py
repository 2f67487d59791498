"""A worker that dies is named at once, with all that it takes to find the bug."""

import concurrent.futures
import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import threading
import time

import pytest
import torch
from support import hosts, procfs
from support.data import Items, MiB, Patterns
from support.fresh import run_fresh, wait_for
from support.patience import FOR_EVER, without_fallbacks
from support.pinning import pretend_accelerator

from shmloader import RingContext, SegmentError, WorkerDiedError, _core, make_loader
from shmloader._os.linux.memory import HostMemory


def read_null():
    ctypes.string_at(0)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


DEATHS = {
    "segfault": (read_null, "was killed by SIGSEGV", "in read_null"),
    "abort": (os.abort, "was killed by SIGABRT", "in __getitem__"),
    "kill": (kill_self, "was killed by SIGKILL", "OOM counter"),
    "_exit(3)": (lambda: os._exit(3), "exited with code 3", ""),
    "_exit(0)": (lambda: os._exit(0), "exited with code 0", ""),
    "sys.exit": (lambda: sys.exit(4), "exited with code 4", "SystemExit"),
}


class Doomed(Patterns):
    def __init__(self, die):
        super().__init__(400)
        self.die = die

    def __getitem__(self, index):
        if index == 13:
            self.die()
        return super().__getitem__(index)


def death(loader):
    """The error's message."""
    batches, seen = iter(loader), []
    with pytest.raises(WorkerDiedError) as raised:
        for batch in batches:
            seen += loader.dataset.check(batch)
    assert seen == list(range(len(seen)))
    assert f"worker 1 (pid {batches._workers[1].pid})" in str(raised.value)
    assert "while loading sample indices [12, 13, 14, 15]" in str(raised.value)
    with pytest.raises(WorkerDiedError):
        next(batches)
    return str(raised.value)


@pytest.mark.parametrize("driver", ["main", "pin thread", "thread"])
@pytest.mark.parametrize("name", DEATHS)
def test_each_death_is_named_with_no_wait_for_torchs_poll(name, driver, monkeypatch):
    without_fallbacks(monkeypatch.setattr)
    die, how, detail = DEATHS[name]
    if driver == "pin thread":
        pretend_accelerator(monkeypatch.setattr)
    loader = make_loader(Doomed(die), 4, num_workers=2, pin_memory=driver == "pin thread")
    if driver == "thread":
        with concurrent.futures.ThreadPoolExecutor() as pool:
            message = pool.submit(death, loader).result()
    else:
        message = death(loader)
    assert how in message
    assert detail in message
    assert "pytest_runtest" not in message or name == "sys.exit"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_bare_context_under_each_start_method(method):
    dataset = Doomed(read_null)
    message = death(
        torch.utils.data.DataLoader(
            dataset, 4, num_workers=2, multiprocessing_context=RingContext(method)
        )
    )
    assert "SIGSEGV" in message
    assert "in read_null" in message


def bus_error():
    os.kill(os.getpid(), signal.SIGBUS)


def what_each_transport_says(die_by):
    """Stock's SIGCHLD handler may raise at any line, so this has a process of its own."""
    die = {name: die for name, (die, _, _) in DEATHS.items()} | {"bus error": bus_error}
    said = []
    for transport in ("ring", "stock"):
        loader = make_loader(Items(lambda _: die[die_by](), 1), num_workers=1, transport=transport)
        with pytest.raises(RuntimeError) as raised:
            list(loader)
        errors = filter(None, (raised.value, raised.value.__cause__))
        said.append([re.sub(r"(pid\S*) \d+", r"\1 N", str(error)) for error in errors])
    return said


@pytest.mark.parametrize("name", ["segfault", "bus error", "kill", "_exit(3)", "_exit(0)"])
def test_the_message_holds_all_that_stock_says(name):
    [ring], stock = run_fresh(what_each_transport_says, name)
    assert stock[0].startswith("DataLoader worker (pid")
    for sentence in stock:
        assert sentence in ring
    assert ring.startswith(stock[-1])


def test_a_crash_in_worker_init_fn():
    loader = make_loader([1], num_workers=1, worker_init_fn=lambda _: read_null())
    with pytest.raises(WorkerDiedError, match=r"(?s)SIGSEGV during start-up.*in read_null"):
        list(loader)


def test_a_crash_in_an_iterable_dataset():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from range(4)
            os._exit(0)

    with pytest.raises(WorkerDiedError, match="code 0 while loading batch 2 of an iterable"):
        list(make_loader(Stream(), 2, num_workers=1))


def test_a_thread_of_the_dataset_cannot_keep_a_failed_worker_alive():
    class Stream(torch.utils.data.IterableDataset):
        thread = None

        def __iter__(self):
            if self.thread:
                raise OSError("no second pass")
            self.thread = threading.Thread(target=time.sleep, args=(100,))
            self.thread.start()
            return iter([1])

    loader = make_loader(Stream(), num_workers=1, persistent_workers=True)
    assert list(loader) == [1]
    with pytest.raises(WorkerDiedError, match="OSError: no second pass"):
        list(loader)


def test_a_worker_killed_halfway_through_a_write():
    batches = iter(make_loader(Patterns(2, 8 * MiB), 2, num_workers=1, ring_bytes="64KiB"))
    [worker] = batches._workers
    wait_for(lambda: worker.handle.endpoint.status().phase is _core.Phase.SENDING)
    worker.kill()
    with pytest.raises(WorkerDiedError, match=r"SIGKILL while sending sample indices \[0, 1\]"):
        next(batches)


def test_a_grandchild_that_holds_the_sentinel_hides_nothing():
    release = multiprocessing.Event()

    def fork_and_die():
        if os.fork() == 0:
            release.wait(FOR_EVER)
        os._exit(1)

    try:
        assert "code 1" in death(make_loader(Doomed(fork_and_die), 4, num_workers=2))
    finally:
        release.set()


@pytest.mark.skipif(not hasattr(torch.utils.data.DataLoader([]), "in_order"), reason="torch 2.6")
def test_a_death_is_noticed_while_other_workers_keep_the_trainer_fed():
    dataset = Doomed(kill_self)
    dataset.length = 10**9  # The other worker never runs out.
    with pytest.raises(WorkerDiedError, match="SIGKILL"):
        for _ in make_loader(dataset, 4, num_workers=2, in_order=False):
            time.sleep(0.005)


def test_the_error_waits_for_next_and_a_persistent_loader_then_starts_afresh():
    dataset = Patterns(16)
    loader = make_loader(dataset, 4, num_workers=2, persistent_workers=True)
    dataset.check_epoch(loader)
    pid = loader._iterator._workers[0].pid
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not procfs.running(pid))
    with pytest.raises(WorkerDiedError, match="SIGKILL while idle"):
        list(loader)
    dataset.check_epoch(loader)


@pytest.mark.parametrize(
    ("after", "verdict"), [(3, "rose from 2 to 3: the job ran out"), (2, "did not rise")]
)
def test_sigkill_says_whether_the_oom_counter_rose(after, verdict, tmp_path, monkeypatch):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "proc/self/mountinfo").write_text("1 1 0:1 / / rw - cgroup2 none rw\n")
    (tmp_path / "memory.events").write_text("oom 9\noom_kill 2\n")
    monkeypatch.setattr("shmloader._os.memory.host_memory", lambda: HostMemory(tmp_path))

    def out_of_memory():
        (tmp_path / "memory.events").write_text(f"oom 9\noom_kill {after}\n")
        kill_self()

    assert verdict in death(make_loader(Doomed(out_of_memory), 4, num_workers=2))


def death_with_sigchld_ignored():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    faulthandler.enable()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(death, make_loader(Doomed(read_null), 4, num_workers=2)).result()


def test_a_trainer_that_ignores_sigchld():
    assert "in read_null" in run_fresh(death_with_sigchld_ignored)


@pytest.mark.parametrize("pin", [False, True])
def test_a_scribbled_segment_is_an_error(pin, monkeypatch):
    if pin:
        pretend_accelerator(monkeypatch.setattr)
    release, before = multiprocessing.Event(), set(procfs.segment_mappings())
    batches = iter(make_loader(Items(lambda _: release.wait(60), 1), num_workers=1, pin_memory=pin))
    [header] = [at for at, end in set(procfs.segment_mappings()) - before if end - at == 384 << 10]
    ctypes.memset(header + 512, 0xEE, 8)  # The result ring's write cursor.
    batches._shmloader_driver.pool.inbox.interrupt()
    with pytest.raises(SegmentError, match="corrupt"):
        next(batches)
    release.set()


def out_of_descriptors():
    loader = make_loader(Patterns(8), num_workers=8)
    hosts.limit("NOFILE", len(os.listdir("/proc/self/fd")) + 20)
    with pytest.raises((SegmentError, OSError), match="Too many open files"):
        iter(loader)
    return wait_for(lambda: not multiprocessing.active_children())


def test_running_out_of_descriptors_at_start_up_leaves_no_worker():
    assert run_fresh(out_of_descriptors)
