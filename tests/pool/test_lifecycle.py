"""Forks, signals and shutdown: nothing hangs, and nothing lingers."""

import errno
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
import torch
from support import hosts, procfs
from support.data import Items, MiB, Patterns
from support.fresh import Fresh, run_fresh, wait_for
from support.patience import FOR_EVER, without_fallbacks
from support.pinning import pretend_accelerator

from shmloader import ShmLoaderError, WorkerDiedError, _core, make_loader


def helper_leaves_by_sys_exit(pin):
    if pin:
        pretend_accelerator()
    dataset, seen = Patterns(64), []
    for batch in make_loader(dataset, 4, num_workers=2, pin_memory=pin, persistent_workers=True):
        if len(seen) == 8:
            if (pid := os.fork()) == 0:
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        seen += dataset.check(batch)
    return seen


@pytest.mark.parametrize("pin", [False, True])
def test_a_forked_helper_that_leaves_by_sys_exit(pin):
    with Fresh(helper_leaves_by_sys_exit, pin) as child:
        assert child.result() == list(range(64))
        assert "Error" not in child.output


def collected_in_a_worker():
    gc.disable()
    dataset = Patterns(32)
    abandoned = [iter(make_loader(dataset, 4, num_workers=2))]
    abandoned.append(abandoned)
    first = next(abandoned[0])

    def collect(index):
        abandoned.clear()
        gc.collect()
        return index

    assert list(make_loader(Items(collect, 4), None, num_workers=2)) == [0, 1, 2, 3]
    dataset.check_epoch([first, *abandoned[0]])


def test_an_iterator_collected_inside_a_later_loaders_worker():
    with Fresh(collected_in_a_worker) as child:
        child.result()
        assert child.output == ""


def test_an_inherited_iterator_refuses_to_run():
    batches = iter(make_loader(range(4), None, num_workers=1))
    if (pid := os.fork()) == 0:
        try:
            next(batches)
        except ShmLoaderError as error:
            os._exit("forked from" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert list(batches) == [0, 1, 2, 3]


class Slow(Patterns):
    def __getitem__(self, index):
        time.sleep(0.003)
        return super().__getitem__(index)


def interrupted_like_a_notebook(method, pin):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if pin:
        pretend_accelerator()
    dataset = Slow(32)
    loader = make_loader(
        dataset,
        4,
        num_workers=2,
        persistent_workers=True,
        ring_bytes="64KiB",
        multiprocessing_context=method,
        pin_memory=pin,
    )
    dataset.check_epoch(loader)
    # Breaking early leaves tasks behind, so many interrupts land in the next epoch's handshake.
    for delay in range(1, 60, 6):
        timer = threading.Timer(delay / 1000, os.killpg, (0, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                next(iter(loader))
        timer.join()
        dataset.check_epoch(loader)
    return True


@pytest.mark.parametrize(
    ("method", "pin"), [("fork", False), ("fork", True), ("spawn", False), ("forkserver", False)]
)
def test_ctrl_c_to_all_processes_then_a_whole_epoch(method, pin):
    assert run_fresh(interrupted_like_a_notebook, method, pin)


def interrupted_during_start_up():
    signal.signal(signal.SIGINT, lambda *_: None)
    batches = iter(make_loader(range(4), None, num_workers=1, multiprocessing_context="spawn"))
    os.killpg(0, signal.SIGINT)
    return list(batches)


def test_ctrl_c_while_a_spawned_worker_is_still_importing():
    assert run_fresh(interrupted_during_start_up) == [0, 1, 2, 3]


@pytest.fixture
def interrupt_in():
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    main = threading.main_thread().ident
    yield lambda s: threading.Timer(s, signal.pthread_kill, (main, signal.SIGUSR1)).start()
    signal.signal(signal.SIGUSR1, previous)


def test_an_interrupt_in_the_middle_of_a_message_loses_nothing(interrupt_in):
    dataset = Patterns(4, 4 * MiB)
    batches = iter(make_loader(dataset, num_workers=1, ring_bytes="64KiB"))
    [worker] = batches._workers
    wait_for(lambda: worker.handle.endpoint.status().phase is _core.Phase.SENDING)
    time.sleep(0.1)
    os.kill(worker.pid, signal.SIGSTOP)
    with pytest.raises(KeyboardInterrupt):
        interrupt_in(0.3)
        next(batches)
    os.kill(worker.pid, signal.SIGCONT)
    dataset.check_epoch(batches)


@pytest.mark.parametrize("pin", [False, True])
def test_a_batch_that_the_iterator_dropped_is_an_error_and_not_a_hang(pin, monkeypatch):
    if pin:
        pretend_accelerator(monkeypatch.setattr)
    loader = make_loader(range(6), None, num_workers=1, persistent_workers=True, pin_memory=pin)
    batches = iter(loader)
    batches._get_data()  # As if an interrupt had come before the iterator stored this.
    with pytest.raises(ShmLoaderError, match="will never come"):
        next(batches)
    assert list(loader) == list(range(6))


class Preempted(Exception):
    pass


def halve_and_signal(tensor):
    tensor.div_(2)
    if tensor[0] == 1:
        signal.raise_signal(signal.SIGUSR1)
    return tensor


class HalvedOnArrival:
    def __init__(self, index):
        self.tensor = torch.full((10_000,), 2.0 * index)

    def __reduce__(self):
        return halve_and_signal, (self.tensor,)


@pytest.mark.parametrize("error", [KeyboardInterrupt, Preempted])
def test_a_handlers_exception_while_unpickling_comes_as_it_is_and_no_wrong_batch_follows(error):
    def handler(*_):
        raise error

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        batches = iter(make_loader(Items(HalvedOnArrival, 3), None, num_workers=1))
        assert next(batches)[0] == 0
        with pytest.raises(error):
            next(batches)
        with pytest.raises(ShmLoaderError, match="will never come"):
            next(batches)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def interrupted_while_constructing(step):
    pretend_accelerator()
    list(make_loader([0], num_workers=1))  # OpenBLAS ends its threads at the first fork.
    before = procfs.footprint()
    owner = {"worker": multiprocessing.process.BaseProcess, "pin thread": threading.Thread}[step]
    start = owner.start

    def start_then_interrupt(self):
        start(self)
        owner.start = start
        raise KeyboardInterrupt

    owner.start = start_then_interrupt
    with pytest.raises(KeyboardInterrupt):
        iter(make_loader(Patterns(8), num_workers=2, pin_memory=True))
    gc.collect()
    return wait_for(lambda: procfs.footprint() == before)


@pytest.mark.parametrize("step", ["worker", "pin thread"])
def test_ctrl_c_inside_iter_leaves_nothing_behind(step):
    assert run_fresh(interrupted_while_constructing, step)


def terminated_with_a_handler(method):
    dataset, seen, signals = Slow(64), [], []
    loader = make_loader(dataset, 4, num_workers=2, multiprocessing_context=method)
    for batch in loader:
        if len(seen) == 8:
            signal.signal(signal.SIGTERM, lambda *_: signals.append("caught"))
            os.killpg(0, signal.SIGTERM)
        seen += dataset.check(batch)
    return seen, signals


def test_sigterm_to_the_whole_job_while_the_trainer_has_a_handler(start_method):
    assert run_fresh(terminated_with_a_handler, start_method) == (list(range(64)), ["caught"])


@pytest.mark.needs("a list of signal handlers in /proc")
def test_sigterm_to_one_worker_is_a_death_if_the_trainer_has_no_handler():
    batches = iter(make_loader(Slow(10_000), 4, num_workers=1))
    next(batches)
    os.kill(batches._workers[0].pid, signal.SIGTERM)
    with pytest.raises(WorkerDiedError, match="SIGTERM"):
        list(batches)


def footprints_with_sigchld_ignored():
    list(make_loader([0], num_workers=1))  # torch installs its own handler once.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    before = procfs.footprint()
    list(make_loader([0], num_workers=2))
    gc.collect()
    return before, procfs.footprint(), len(multiprocessing.active_children())


def test_workers_whose_exit_status_is_lost_leave_nothing():
    before, after, children = run_fresh(footprints_with_sigchld_ignored)
    assert (after, children) == (before, 0)


def test_a_worker_that_outlasts_sigterm_is_killed_and_the_user_is_told(tmp_path, monkeypatch):
    def load(index):
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "terminated").touch())
        (tmp_path / "loading").touch()
        time.sleep(100)

    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    batches = iter(make_loader(Items(load, 1), num_workers=1))
    [worker] = batches._workers
    wait_for((tmp_path / "loading").exists)
    with pytest.warns(RuntimeWarning, match="worker 0 .* was killed"):
        del batches
    assert worker.exitcode == -signal.SIGKILL and (tmp_path / "terminated").exists()


def test_sigterm_ends_a_stuck_worker_although_the_trainer_has_a_handler(monkeypatch):
    without_fallbacks(monkeypatch.setattr)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        batches = iter(make_loader(Items(never_returns, 1), num_workers=1))
        [worker] = batches._workers
        wait_for(lambda: worker.handle.endpoint.status().phase is _core.Phase.LOADING)
        del batches
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert worker.exitcode == 0


def test_workers_that_wait_on_the_ring_leave_by_themselves(monkeypatch):
    without_fallbacks(monkeypatch.setattr)
    batches = iter(make_loader(Patterns(100, MiB), num_workers=4, ring_bytes="64KiB"))
    workers, sending = list(batches._workers), _core.Phase.SENDING
    wait_for(lambda: all(worker.handle.endpoint.status().phase is sending for worker in workers))
    del batches
    assert [worker.exitcode for worker in workers] == [0, 0, 0, 0]


def never_returns(index):
    time.sleep(FOR_EVER)


def trainer_with_all_kinds_of_worker(method, pidfd, then):
    without_fallbacks()
    if not pidfd:
        hosts.deny("pidfd_open", error=errno.ENOSYS)
    options = {"num_workers": 1, "multiprocessing_context": method}
    iterators = {
        _core.Phase.IDLE: iter(make_loader(Patterns(100), **options)),
        _core.Phase.SENDING: iter(make_loader(Patterns(100, MiB), ring_bytes=1, **options)),
        _core.Phase.LOADING: iter(make_loader(Items(never_returns, 9), **options)),
    }
    for phase, iterator in iterators.items():
        endpoint = iterator._workers[0].handle.endpoint
        wait_for(lambda endpoint=endpoint, phase=phase: endpoint.status().phase is phase, 60)
    globals()["kept_until_exit"] = iterators
    print("workers", *(iterator._workers[0].pid for iterator in iterators.values()))
    if then == "wait":
        signal.pause()


def group_members(group):
    def in_group(pid):
        try:
            return os.getpgid(pid) == group and procfs.running(pid)
        except ProcessLookupError:
            return False

    return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if in_group(pid)]


@pytest.mark.parametrize(
    ("method", "pidfd"),
    [
        ("fork", True),
        pytest.param("fork", False, marks=pytest.mark.needs("seccomp")),
        ("spawn", True),
        ("forkserver", True),
    ],
)
def test_nothing_outlives_a_killed_trainer(method, pidfd, tmp_path):
    env = {"TMPDIR": str(tmp_path)}
    with Fresh(trainer_with_all_kinds_of_worker, method, pidfd, "wait", env=env) as trainer:
        workers = list(map(int, trainer.line("workers").split()))
        trainer.process.kill()
        wait_for(lambda: not any(map(procfs.running, workers)))
        wait_for(lambda: not group_members(trainer.process.pid))
    assert list(tmp_path.iterdir()) == []


def test_a_trainer_that_ends_with_live_iterators_ends_quietly():
    with Fresh(trainer_with_all_kinds_of_worker, "fork", True, "exit") as trainer:
        trainer.line("workers")
        trainer.result()
        assert not group_members(trainer.process.pid)
        assert len(trainer.output.splitlines()) == 1


def loader_in_a_child_process():
    """As under torch.multiprocessing.spawn, where no atexit handler runs."""

    def rank():
        globals()["kept_until_exit"] = batches = iter(make_loader(range(99), None, num_workers=2))
        assert list(itertools.islice(batches, 3)) == [0, 1, 2]

    without_fallbacks()
    signal.signal(signal.SIGTERM, lambda *_: None)
    process = multiprocessing.Process(target=rank)
    process.start()
    process.join()
    return process.exitcode


def test_a_trainer_that_is_itself_a_child_process():
    assert run_fresh(loader_in_a_child_process) == 0
