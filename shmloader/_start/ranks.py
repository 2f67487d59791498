"""How many ranks of this job share the host's memory.

Most launchers say so in a variable. Lightning's and `torch.multiprocessing.spawn` do not, so their
ranks are counted among this process's siblings and children.
"""

import os
import re

from shmloader._compat import mp
from shmloader._os import processes

# torchrun, Open MPI, MPICH and Intel MPI, MVAPICH, Horovod.
_COUNT_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "HOROVOD_LOCAL_SIZE",
)


def local_ranks() -> int:
    """The number of ranks on this host, this process included."""
    declared = _declared()
    if declared > 1:
        return declared
    # A launcher that starts one task on each host may leave that task to start the ranks.
    return max(declared or _slurm_tasks(), _spawned_by_torch() or _started_by_lightning(), 1)


def _number(name: str) -> int:
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else 0


def _declared() -> int:
    counts = [_number(name) for name in _COUNT_VARIABLES]
    # DeepSpeed's name is so plain that another program could use it. DeepSpeed sets both.
    if "LOCAL_RANK" in os.environ:
        counts.insert(1, _number("LOCAL_SIZE"))
    return next(filter(None, counts), 0)


def _slurm_tasks() -> int:
    """Slurm lists a count for each node, and writes "2,2,2,1" as "2(x3),1"."""
    # Not SLURM_TASKS_PER_NODE, which in a batch script may be the number of allocated CPUs.
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE")
    node = _number("SLURM_NODEID")
    tasks = 0
    for entry in (text or "").split(","):
        if not (match := re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", entry.strip())):
            return 0
        tasks = int(match[1])
        node -= int(match[2] or 1)
        if node < 0:
            break
    return tasks


def _spawned_by_torch() -> int:
    """The ranks of `torch.multiprocessing.spawn`, or 0 if this process is not one of them.

    A rank is told only its own index. The parent starts the ranks in order and then waits. So the
    ranks are `index` siblings before this process, and every similar sibling after it.
    """
    target, args = mp.current_call()
    if getattr(target, "__module__", None) != "torch.multiprocessing.spawn":
        return 0
    index = next((value for value in args if type(value) is int), 0)
    own = os.getpid()
    command = _command(own)
    alike = [pid for pid in processes.children(os.getppid()) if _command(pid) == command]
    if own not in alike:
        return index + 1
    earlier = sorted(alike, key=processes.start_order).index(own)
    return len(alike) - max(earlier - index, 0)


def _started_by_lightning() -> int:
    """Rank 0 starts the other ranks as its children, each with its LOCAL_RANK and the job's port.

    Ranks that a shell script starts with the same variables are siblings, and are found too.
    """
    own, port = os.environ.get("LOCAL_RANK"), os.environ.get("MASTER_PORT")
    if not own or not port:
        return 0
    # Lightning's rank 0 sets its variables after it has started, so the search below misses it.
    ranks = {own, "0"} if "NODE_RANK" in os.environ else {own}
    for pid in (*processes.children(os.getpid()), *processes.children(os.getppid())):
        entries = processes.initial_environment(pid)
        if f"MASTER_PORT={port}" in entries:
            ranks.update(e.partition("=")[2] for e in entries if e.startswith("LOCAL_RANK="))
    return sum(rank.isdecimal() for rank in ranks)


def _command(pid: int) -> str:
    """The command line without digits, as each child is given its own descriptor numbers."""
    return re.sub(r"\d+", "", processes.command_line(pid))
