"""The training jobs that memory_limit.py runs under a limit: `memory_limit_jobs.py JOB TRANSPORT`.

A job exits with 0 only if every batch arrived, in order and with the right values.
"""

from __future__ import annotations

import mmap
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

MiB = 1 << 20
# Twice what four workers prefetch. A page fault is slow in the guest, so more would take minutes.
BATCHES = 16

Sample = tuple[torch.Tensor, int]


class Images(Dataset[Sample]):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return torch.full((3, 224, 224), float(index)), index


class Thumbnails(Dataset[Sample]):
    """Small samples, which are cut from 880 MiB of pictures."""

    def __init__(self) -> None:
        self.load: Callable[[int], Sample] = self.decode

    def __len__(self) -> int:
        return 1536

    def decode(self, index: int) -> Sample:
        """The picture takes memory only in a cache. That spares stock's job the page faults."""
        return torch.tensor(float(index)).expand(3, 224, 224), index

    def __getitem__(self, index: int) -> Sample:
        image, label = self.load(index)
        return image[:, ::56, ::56].clone(), label


def make_loader(
    transport: str, batch_size: int, dataset: Dataset[Sample] | None = None, **options: Any
) -> DataLoader[Sample]:
    dataset = dataset or Images(BATCHES * batch_size)
    options |= {"batch_size": batch_size, "num_workers": 4, "multiprocessing_context": "fork"}
    if transport == "stock":
        return DataLoader(dataset, **options)
    import shmloader

    return shmloader.make_loader(dataset, **options)


def allocate(size: int) -> mmap.mmap:
    """Private memory, all of it resident. One call is much quicker than a fault for each page."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    # MAP_POPULATE may give up silently, and a write cannot.
    memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
    return memory


def slow_step() -> None:
    """Wait until nothing else in the guest can run. The prefetch is then full."""
    calm = 0
    while calm < 4:
        time.sleep(0.05)
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
        calm = calm + 1 if runnable == 1 else 0


def train(loader: DataLoader[Sample]) -> None:
    seen, batch_size = 0, loader.batch_size or 1
    for images, labels in loader:
        expected = torch.arange(seen, seen + batch_size)
        assert images.shape == (batch_size, 3, 224, 224)
        for values in (labels, images.amin((1, 2, 3)), images.amax((1, 2, 3))):
            assert torch.equal(values, expected.to(values.dtype)), f"wrong batch at sample {seen}"
        seen += batch_size
        slow_step()
    assert seen == BATCHES * batch_size, f"only {seen} samples arrived"


def training(transport: str) -> None:
    """The trainer holds a model while the prefetch is full."""
    model = allocate(270 * MiB)
    train(make_loader(transport, 64))
    del model


def checkpoint(transport: str) -> None:
    """Right after an epoch, the trainer needs the memory that the batches had."""
    loader = make_loader(transport, 32, persistent_workers=True)
    train(loader)
    allocate(600 * MiB)


def cache(transport: str) -> None:
    """The ring's job has a cache that could outgrow the limit, and stock's has none. Once the cache
    is as large as it gets, the trainer needs most of that memory."""
    dataset, shared = Thumbnails(), None
    if transport == "ring":
        import shmloader

        dataset.load = shared = shmloader.SharedCache(dataset.load, "8GiB")
    loader = make_loader(transport, 64, dataset, persistent_workers=True)

    def epoch() -> None:
        images, labels = map(torch.cat, zip(*loader, strict=True))
        assert labels.tolist() == list(range(len(dataset)))
        assert (images == labels.view(-1, 1, 1, 1)).all()
        print(shared and shared.cache_info(), flush=True)

    epoch()
    assert not shared or shared.cache_info().bytes > 128 * MiB, "the cache has stayed too small"
    model = allocate(450 * MiB)
    epoch()
    del model


JOBS: dict[str, Callable[[str], None]] = {it.__name__: it for it in (training, checkpoint, cache)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    JOBS[sys.argv[1]](sys.argv[2])
