"""Two hazards of stock's workers, which the ring names."""

import os
import signal
import subprocess
import sys

import pytest
from support.data import Items
from support.fresh import Fresh, environment, wait_for
from torch.utils.data import get_worker_info

from shmloader import make_loader


def job_that_is_warned(folder, ends_at_once, is_set_in_worker):
    def save(*_):
        (folder / str(get_worker_info() is not None)).touch()

    signal.signal(signal.SIGUSR1, save)
    start = (lambda _: signal.signal(signal.SIGUSR1, save)) if is_set_in_worker else None
    batches = iter(make_loader(Items(int, 9), num_workers=2, worker_init_fn=start))
    next(batches), next(batches)
    os.killpg(0, signal.SIGUSR1)
    wait_for(lambda: (folder / "True").exists() and (folder / "False").exists())
    sys.kept = batches
    return ends_at_once or len(list(batches))


@pytest.mark.parametrize(
    ("ends_at_once", "is_set_in_worker"), [(False, False), (True, False), (False, True)]
)
def test_an_inherited_handler_runs_and_the_trainer_says_so(
    ends_at_once, is_set_in_worker, tmp_path
):
    with Fresh(job_that_is_warned, tmp_path, ends_at_once, is_set_in_worker) as job:
        assert job.result() == (ends_at_once or 7)
        assert job.output.count("handler for SIGUSR1 has also run in worker") == (
            not is_set_in_worker
        )


BREAKPOINT = """
import shmloader
class Data:
    def __len__(self): return 1
    def __getitem__(self, index):
        breakpoint()
        return index
list(shmloader.make_loader(Data(), num_workers=1, multiprocessing_context="fork"))
"""


def test_a_breakpoint_says_what_to_do():
    command, env = [sys.executable, "-c", BREAKPOINT], environment(PYTHONBREAKPOINT="")
    done = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode and "no stdin, so use num_workers=0" in done.stderr
