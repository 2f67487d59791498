"""The epoch that `shmloader doctor` tries, in a process of its own."""

import multiprocessing
import pickle
import time
from collections.abc import Iterable

import torch

import shmloader
from shmloader._api.fallback import obstacle

_BATCH_SIZE = 20
_BATCHES = 8
# A worker that does not fork imports torch before its first batch.
_TIMEOUT_SECONDS = 20 if multiprocessing.get_all_start_methods()[0] == "fork" else 50


class _Mebibytes(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return _BATCH_SIZE * _BATCHES

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((1 << 18,), index, dtype=torch.int32)


def main(transport: str) -> None:
    if transport == "ring" and (why := obstacle()):
        raise shmloader.ShmLoaderError(f"it cannot work here: {why}")
    # With no workers first, so that a fault of this trial is not taken for the transport's.
    dataset = pickle.loads(pickle.dumps(_Mebibytes()))
    _check_epoch(torch.utils.data.DataLoader(dataset, _BATCH_SIZE), step_seconds=0)
    print("\ntrial: ready", flush=True)
    make = shmloader.make_loader if transport == "ring" else torch.utils.data.DataLoader
    # During each step, the workers fill their prefetch.
    _check_epoch(make(dataset, _BATCH_SIZE, num_workers=2, timeout=_TIMEOUT_SECONDS), 0.05)
    print("\ntrial: ok", flush=True)


def _check_epoch(batches: Iterable[torch.Tensor], step_seconds: float) -> None:
    seen: list[int] = []
    for batch in batches:
        time.sleep(step_seconds)
        seen += [int(row[0]) for row in batch if row.min() == row.max()]
    if seen != list(range(_BATCH_SIZE * _BATCHES)):
        raise ValueError("the batches arrived with wrong values")
