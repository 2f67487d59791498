"""A short run of verify/chaos.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.fresh import environment

CHAOS = Path(__file__).parents[1] / "verify" / "chaos.py"

# The scripts find a hang themselves. On a busy host, they take several times as long.
pytestmark = pytest.mark.timeout(600)


def test_no_wrong_batch_hang_or_leak_under_random_faults():
    command = [sys.executable, CHAOS, "--seed", "0", "--batches", "8000", "--kills", "10"]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=580)
    assert run.returncode == 0, run.stderr
    assert "Traceback" not in run.stderr, run.stderr
    counts = json.loads(run.stdout)
    assert counts["batches"] >= 8000
    assert counts["kills"] >= 10
    faults = ("keeps", "breaks", "stops", "interrupts", "epochs with the pin thread")
    for name in (*faults, "loaders from the template", "zero_copy", "copied", "streamed", "audits"):
        assert counts[name] > 0, name


@pytest.mark.parametrize("more", [[], ["--seeded"]], ids=str)
def test_no_batch_changes_when_workers_are_killed_and_replaced(more):
    command = [sys.executable, CHAOS.with_name("chaos_restarts.py"), "--restarts", "100", *more]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=580)
    assert run.returncode == 0, run.stderr
    assert "Traceback" not in run.stderr, run.stderr
    assert json.loads(run.stdout)["restarts"] >= 100
