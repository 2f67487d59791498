"""Ctrl-C and other signal handlers, at the worst points of a loader's life."""

import atexit
import contextlib
import gc
import itertools
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from support.data import Items
from support.fresh import run_fresh, wait_for
from support.pinning import pretend_accelerator
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import shmloader

TRANSPORT = tuple(
    str(Path(shmloader.__file__).parent / folder)
    for folder in ("_start", "_pool", "_stats", "_recovery", "_loader")
)


def in_transport(frame):
    """Or in the queues and locks that it calls."""
    while frame.f_back and frame.f_code.co_filename in (queue.__file__, threading.__file__):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(TRANSPORT)


class Interrupter:
    """Python runs signal handlers as a function starts and as a native call returns."""

    def __init__(self):
        self._pid = os.getpid()
        self.points = set()

    def __call__(self, frame, event, _):
        point = frame.f_code, frame.f_lasti, event
        if (
            event in ("call", "c_return")
            and point not in self.points
            and in_transport(frame)
            and os.getpid() == self._pid
            and signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
        ):
            self.points.add(point)
            print("interrupting", frame.f_code.co_filename, frame.f_lineno)
            raise KeyboardInterrupt  # This also ends the profiling.


def footprint():
    # Older torch keeps each pinning, persistent worker's Process in an exit hook.
    atexit.unregister(getattr(_MultiProcessingDataLoaderIter, "_clean_up_worker", None))
    gc.collect()
    return len(multiprocessing.active_children()), len(os.listdir("/proc/self/fd"))


def interrupt_everywhere(options):
    def new_loader():
        return shmloader.make_loader([7], num_workers=1, **options)

    pretend_accelerator()
    list(new_loader())
    gc.freeze()
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finaliser.
    before, interrupter = footprint(), Interrupter()
    for interrupts in itertools.count():
        loader = new_loader()
        try:
            sys.setprofile(interrupter)
            list(loader)
            loader = None
        except KeyboardInterrupt:
            pass
        sys.setprofile(None)
        if len(interrupter.points) == interrupts:
            return interrupts
        assert loader is None or [batch.item() for batch in loader] == [7]
        del loader
        wait_for(lambda: footprint() == before)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"persistent_workers": True, "pin_memory": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_the_next_epoch_is_whole_and_nothing_is_left(options):
    assert run_fresh(interrupt_everywhere, options) > 100


def interrupt_during_the_fork():
    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)

    # It takes the signal that the forking thread has blocked.
    threading.Thread(target=time.sleep, args=(100,), daemon=True).start()
    loader = shmloader.make_loader([7], num_workers=1)
    list(loader)
    before = footprint()
    os.register_at_fork(after_in_parent=interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    with pytest.raises(KeyboardInterrupt):
        interrupt()
    wait_for(lambda: footprint() == before)
    with pytest.raises(ChildProcessError):
        os.wait()
    return True


def test_ctrl_c_during_a_fork_is_put_off_and_not_lost():
    assert run_fresh(interrupt_during_the_fork)


def interrupt_after_system_put_our_handler_back():
    started, resume = os.pipe(), os.pipe()
    os.set_inheritable(started[1], True)
    os.set_inheritable(resume[0], True)
    command = f"echo > /proc/self/fd/{started[1]}; read _ < /proc/self/fd/{resume[0]}"
    shell = threading.Thread(target=os.system, args=(command,))

    def start_shell():
        if shell.ident is None:
            shell.start()
            os.read(started[0], 1)

    os.register_at_fork(after_in_parent=start_shell)
    loader = shmloader.make_loader([7], num_workers=1)
    list(loader)
    os.write(resume[1], b"\n")
    shell.join()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        list(loader)
    return True


def test_ctrl_c_still_works_if_os_system_overlapped_a_fork():
    assert run_fresh(interrupt_after_system_put_our_handler_back)


def interrupt_while_stdout_blocks(in_thread):
    flushing = threading.Event()

    def block():
        while True:
            time.sleep(0.01)  # A long sleep misses a signal that comes just before it begins.

    class Blocked:
        def flush(self):
            flushing.set()
            block()

    def interrupt():
        flushing.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    loader = shmloader.make_loader([7], num_workers=1)
    with pytest.raises(KeyboardInterrupt), contextlib.redirect_stdout(Blocked()):
        threading.Thread(target=interrupt).start()
        if in_thread:
            threading.Thread(target=list, args=(loader,), daemon=True).start()
            block()
        list(loader)
    return True


@pytest.mark.parametrize("in_thread", [False, True])
def test_ctrl_c_works_while_a_start_waits_for_stdout(in_thread):
    assert run_fresh(interrupt_while_stdout_blocks, in_thread)


def time_out_despite_a_slow_handler():
    pretend_accelerator()
    stuck = Items(lambda _: time.sleep(100), 1)
    batches = iter(shmloader.make_loader(stuck, num_workers=1, pin_memory=True, timeout=1))
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.4))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    batches._workers[0].kill()
    return True


def test_a_slow_signal_handler_does_not_stop_the_watch_on_a_pin_thread():
    assert run_fresh(time_out_despite_a_slow_handler)
