"""Two ranks hold one SharedList and one SharedCache, under each launcher."""

import sys

import pytest
from test_frameworks import free_port, run  # noqa: F401 - `run` is a fixture.

pytestmark = pytest.mark.timeout(400)


def test_under_torchrun(run):  # noqa: F811
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2")
    address = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    assert "shmloader:" not in run("with_a_group.py", launcher=(*torchrun, *address), ranks=2)


def test_under_lightning(run):  # noqa: F811
    assert "shmloader:" not in run("with_a_group.py", "lightning", ranks=2)
