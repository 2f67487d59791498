"""Checks the word that `seed=` gives: that a sample depends only on its index and its draws."""

import itertools
from collections.abc import Mapping
from typing import Any

import shmloader
from shmloader._cli.bench.consumer import checksum
from shmloader._cli.checkup.probe import Finding

_MOST_BATCHES, _LEAST_SAMPLES, _WORKERS = 12, 64, 3


def seed_of(source: Any) -> int | None:
    if isinstance(source, shmloader.SeededLoader):
        return int(source.seed)
    context = getattr(source, "multiprocessing_context", None)
    return context._options.seed if isinstance(context, shmloader.RingContext) else None


def find(source: Any) -> list[Finding]:
    is_batched = source.batch_sampler is not None
    count = _MOST_BATCHES if is_batched else _LEAST_SAMPLES
    tasks = list(itertools.islice(source.batch_sampler if is_batched else source.sampler, count))
    order = {"batch_sampler": tasks} if is_batched else {"sampler": tasks, "batch_size": None}
    context = source.multiprocessing_context
    method = (context or shmloader.RingContext()).get_start_method()

    def two_epochs(**options: Any) -> list[dict[str, int]]:
        options |= order | {"collate_fn": source.collate_fn, "seed": seed_of(source)}
        loader = shmloader.make_loader(source.dataset, **options)
        return [_fields(batch, "batch") for _ in range(2) for batch in loader]

    # Workers go first, as loading in this process may leave open files in the dataset.
    with_workers = two_epochs(
        num_workers=_WORKERS, multiprocessing_context=method, worker_init_fn=source.worker_init_fn
    )
    try:
        without = two_epochs()
    except Exception as error:
        return [Finding(f"The loader works only with workers. With none, it raises {error!r}.", 0)]
    for number, (ours, theirs) in enumerate(zip(without, with_workers, strict=True)):
        if fields := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            return [Finding(_finding(fields, number % len(tasks), method), 0)]
    return []


def _fields(batch: Any, name: str) -> dict[str, int]:
    """A checksum for each innermost part."""
    parts: Any
    if isinstance(batch, Mapping):
        parts = batch.items()
    elif isinstance(batch, (list, tuple)):
        parts = enumerate(batch)
    else:
        return {name: checksum(batch)}
    return {k: v for key, part in parts for k, v in _fields(part, f"{name}[{key!r}]").items()}


def _finding(fields: list[str], number: int, method: str) -> str:
    lacks = (
        f" Under {method}, a worker also lacks the settings that your script makes in main(), such "
        "as torch.set_default_dtype. Make them in worker_init_fn too."
    )
    return (
        f"{' and '.join(fields[:3])} of batch {number} {'differ' if fields[1:] else 'differs'} "
        f"between no workers and {_WORKERS} workers. With seed=, a sample may depend only on its "
        "index, and on draws from the global generators or from those that the dataset holds. "
        "Look for a library's own generator or one made with no seed in __getitem__, a "
        "counter, the clock, or the worker's id." + lacks * (method != "fork")
    )
