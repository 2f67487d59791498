"""A program that depends on one of stock's habits sees the same on the ring."""

import pytest
import torch
from stocks_habits import PROGRAMS
from support.fresh import Fresh
from torch.utils.data import DataLoader

from shmloader import make_loader


def run(program, make, folder):
    folder.mkdir()
    torch.manual_seed(0)
    return program(make, folder)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_ring_gives_what_stock_does(program, tmp_path):
    env = {"NUMPY_MADVISE_HUGEPAGE": "0"}
    with (
        Fresh(run, program, DataLoader, tmp_path / "stock", env=env) as stock,
        Fresh(run, program, make_loader, tmp_path / "ring", env=env) as ring,
    ):
        expected = stock.result()
        assert expected
        assert ring.result() == expected
