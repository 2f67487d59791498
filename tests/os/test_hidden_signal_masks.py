"""A job-wide SIGTERM on a kernel that, like gVisor, reports every signal mask as 0."""

import os
import signal

import pytest
from support import hosts, procfs
from support.data import Patterns
from support.fresh import Fresh, run_fresh, wait_for

from shmloader import make_loader


@pytest.fixture
def hidden_masks(tmp_path):
    (stat := tmp_path / "stat").write_text("1 (python) S" + " 0" * 49 + "\n")
    return hosts.with_mounts(f"mount --bind {stat} /proc/$$/stat")


def terminated(handler):
    dataset = Patterns(64)
    if handler == "early":
        signal.signal(signal.SIGTERM, lambda *_: None)
    batches = iter(make_loader(dataset, 4, num_workers=2))
    first = [next(batches), next(batches)]
    if handler == "late":
        signal.signal(signal.SIGTERM, lambda *_: None)
    print("workers", *(worker.pid for worker in batches._workers))
    os.killpg(0, signal.SIGTERM)
    dataset.check_epoch([*first, *batches])
    return True


@pytest.mark.parametrize("handler", ["early", "late"])
def test_workers_outlive_a_sigterm_that_the_trainer_handles(hidden_masks, handler):
    assert run_fresh(terminated, handler, wrapper=hidden_masks)


def test_workers_end_with_a_trainer_that_does_not_handle_it(hidden_masks):
    with Fresh(terminated, None, wrapper=hidden_masks) as job:
        workers = list(map(int, job.line("workers").split()))
        assert job.process.wait(60) == -signal.SIGTERM
        wait_for(lambda: not any(map(procfs.running, workers)))
