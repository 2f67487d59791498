"""The count of the ranks that share a host."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
from support.fresh import environment, run_fresh

from shmloader._start.ranks import local_ranks


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "LOCAL_", "MASTER_", "OMPI_", "MPI_", "NODE_RANK")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=8", 8),
        ("LOCAL_WORLD_SIZE=0", 1),
        ("LOCAL_WORLD_SIZE=", 1),
        ("LOCAL_WORLD_SIZE=many", 1),
        ("LOCAL_SIZE=4 LOCAL_RANK=0", 4),
        ("LOCAL_SIZE=256", 1),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=3", 3),
        ("WORLD_SIZE=64 LOCAL_RANK=5 MASTER_PORT=1", 1),
        ("SLURM_NTASKS_PER_NODE=4", 4),
        ("SLURM_NTASKS_PER_NODE=2(x3)", 2),
        ("SLURM_NTASKS_PER_NODE=4 SLURM_NODEID=7", 4),
        ("SLURM_STEP_TASKS_PER_NODE=2(x3),5,1 SLURM_NODEID=2", 2),
        ("SLURM_STEP_TASKS_PER_NODE=2(x3),5,1 SLURM_NODEID=3", 5),
        ("SLURM_STEP_TASKS_PER_NODE=2(x3),5,1 SLURM_NODEID=4", 1),
        ("SLURM_STEP_TASKS_PER_NODE=2(x", 1),
        ("SLURM_STEP_TASKS_PER_NODE=1 SLURM_NTASKS_PER_NODE=8", 1),
        ("SLURM_TASKS_PER_NODE=64", 1),
        ("SLURM_NTASKS_PER_NODE=8 LOCAL_WORLD_SIZE=1", 1),
        ("SLURM_NTASKS_PER_NODE=1 LOCAL_WORLD_SIZE=8", 8),
    ],
)
def test_a_launchers_variables(monkeypatch, variables, ranks):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    assert local_ranks() == ranks


def count_once_all_have_started(index, barrier, counts):
    barrier.wait(90)
    counts[index] = local_ranks()
    barrier.wait(90)


def counts_under_torch_spawn(method):
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["torch"])
    barrier, counts = context.Barrier(2), context.RawArray("i", 2)
    with context.Pool(2) as bystanders:
        torch.multiprocessing.start_processes(
            count_once_all_have_started, (barrier, counts), 2, start_method=method
        )
        return list(counts), bystanders.apply(local_ranks), local_ranks()


@pytest.mark.needs("/proc")
def test_torchs_spawn_counts_its_ranks_and_no_other_process(start_method):
    assert run_fresh(counts_under_torch_spawn, start_method) == ([2, 2], 1, 1)


# What Lightning's launcher does, beside a helper and a rank of another job.
LIKE_LIGHTNING = """
import os, subprocess, sys
from subprocess import PIPE
from shmloader._start.ranks import local_ranks

def start(**variables):
    return subprocess.Popen(
        [sys.executable, __file__], env=os.environ | variables, stdin=PIPE, stdout=PIPE, text=True
    )

if "LOCAL_RANK" in os.environ:
    print("started", flush=True)
    input()
    print(local_ranks(), flush=True)
    sys.stdin.read()
else:
    os.environ.update(MASTER_PORT="1234", NODE_RANK="1", LOCAL_RANK="0", WORLD_SIZE="12")
    others = [start(), start(LOCAL_RANK="7", MASTER_PORT="4321")]
    ranks = [start(LOCAL_RANK="1"), start(LOCAL_RANK="2")]
    for process in others + ranks:
        process.stdout.readline()
    print(local_ranks())
    for process in ranks + others:
        print(file=process.stdin, flush=True)
        print(process.stdout.readline(), end="")
"""


@pytest.mark.needs("/proc")
def test_ranks_that_rank_0_starts_as_its_children(tmp_path):
    (script := tmp_path / "train.py").write_text(LIKE_LIGHTNING)
    done = subprocess.run(
        [sys.executable, script], env=environment(), capture_output=True, text=True, timeout=90
    )
    assert done.stdout.split()[:3] == ["3", "3", "3"], done.stderr
