"""What a careful user would do for any of the peers."""

from __future__ import annotations

import copyreg
import ctypes
from typing import Any

import torch

from benchmarks.job import Job

_RUN_AHEAD_BYTES = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def depth(job: Job, least: int, most: int) -> int:
    """How many batches a worker may run ahead. A deep queue of small ones saves wake-ups."""
    return max(least, min(most, _RUN_AHEAD_BYTES // job.batch_bytes))


def keep_heap_warm() -> None:
    """Keep glibc from giving back the memory of each batch's samples."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 320 << 20)


def prepare_worker() -> None:
    torch.set_num_threads(1)
    # A ring worker reuses that memory too. That is no part of a transport, so peers get it.
    keep_heap_warm()
    # A tensor's own pickle goes through torch.save, at many times the cost of an array's.
    copyreg.pickle(torch.Tensor, _as_array)


def _as_array(tensor: torch.Tensor) -> Any:
    return _as_tensor, (tensor.numpy(),)


def _as_tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)
