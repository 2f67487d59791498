"""The lines that tell of a restart or a bad sample. A job's ranks often share one log."""

import logging
import os
from typing import Any

import torch.distributed

from shmloader._compat.iterator import LoaderIterator
from shmloader._dataset.inner import describe_inner

_log = logging.getLogger("shmloader")


class RecoveryLog:
    def __init__(self, iterator: LoaderIterator) -> None:
        self._iterator = iterator

    def restart(self, details: str) -> None:
        _log.warning("shmloader: %s: a worker has been replaced.\n%s", self._origin(), details)

    def bad_sample(self, index: Any, stand_in: Any, count: int, budget: int, cause: str) -> None:
        _log.warning(
            "shmloader: %s: sample index %.200r%s is bad, and index %.200r stands in for it "
            "(%d of max_bad_samples=%d in this epoch): %s",
            *(self._origin(), index, describe_inner(self._iterator.dataset, index), stand_in),
            *(count, budget, cause),
        )

    def _origin(self) -> str:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if is_distributed else os.environ.get("RANK", 0)
        dataset = self._iterator.dataset
        size = "" if self._iterator.arguments().is_stream else _size_of(dataset)
        return f"rank {rank}, loader of {type(dataset).__qualname__}{size}"


def _size_of(dataset: Any) -> str:
    """Tells a training loader from a validation loader of the same class."""
    try:
        return f" with {len(dataset)} samples"
    except Exception:
        return ""
