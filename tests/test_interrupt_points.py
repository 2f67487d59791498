"""A KeyboardInterrupt at each point of a loader's life where Python could raise one."""

import atexit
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
from support.fresh import run_fresh, wait_for
from support.pinning import pretend_accelerator
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import shmloader

TRANSPORT = str(Path(shmloader.__file__).parent / "_transport")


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


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True, "pin_memory": True}], ids=str)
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
