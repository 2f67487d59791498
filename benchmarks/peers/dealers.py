"""Other ways to deal a dataset's samples to workers. All keep the order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate


def spdl(dataset: Any, batch_size: int, workers: int) -> Iterable[Any]:
    """A pool of processes, which it starts anew for each epoch. A task is a whole batch."""
    from spdl.dataloader import get_pytorch_dataloader

    return get_pytorch_dataloader(  # type: ignore[no-any-return]
        dataset, batch_size, num_workers=workers, multiprocessing_context="fork", in_order=True
    )


class TorchdataThreads:
    """Each thread loads one sample at a time."""

    def __init__(self, dataset: Any, batch_size: int, workers: int) -> None:
        from torchdata import nodes

        indices = nodes.IterableWrapper(range(len(dataset)))
        samples = nodes.ParallelMapper(indices, dataset.__getitem__, workers)
        batches = nodes.Mapper(nodes.Batcher(samples, batch_size), default_collate)
        self._loader = nodes.Loader(nodes.Prefetcher(batches, 2 * workers))

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


def grain_threads(dataset: Any, batch_size: int, workers: int) -> Iterable[Any]:
    """Each thread loads one sample at a time, with Grain's default buffer."""
    import grain

    samples = grain.MapDataset.source(dataset).to_iter_dataset(grain.ReadOptions(workers))
    return samples.batch(batch_size, batch_fn=default_collate)  # type: ignore[no-any-return]
