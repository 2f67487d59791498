"""Finds random draws that repeat between workers or between epochs.

Each worker loads one and the same batch again and again. If the results vary, the batch is random,
and then no two workers or epochs should give the same series of results.
"""

import itertools
from collections import Counter
from typing import Any

from torch.utils.data import BatchSampler, get_worker_info

from shmloader._cli.bench.consumer import checksum
from shmloader._cli.checkup.probe import Finding, seed_alike, set_epoch, with_two_workers
from shmloader._generators import GLOBAL
from shmloader._seeding.apart import SavedStates, restore_states, save_states
from shmloader._seeding.held import generators_of

# A series has at least so many batches, and so many samples.
_LEAST_BATCHES, _LEAST_SAMPLES = 8, 96
_MOST_INDICES = 2_000_000
# Two equal series count only if chance would give them less often than this.
_CHANCE = 1e-5


class _Checksums:
    """A collate function for two series in turn. In the second, the global generators give the
    same numbers for every batch, so that their draws cannot hide another generator's."""

    def __init__(self, collate: Any, length: int) -> None:
        self._collate, self._length = collate, length
        self._calls = 0
        self._states: SavedStates = []

    def __call__(self, samples: Any) -> tuple[int, int]:
        worker, result = get_worker_info(), checksum(self._collate(samples))
        self._calls = (self._calls + 1) % (2 * self._length)
        if self._calls == self._length:
            self._states = save_states(GLOBAL)
        if self._calls >= self._length:
            seed_alike()
        elif not self._calls:
            restore_states(self._states)
        return worker.id if worker else 0, result


def find(source: Any) -> list[Finding]:
    loader = with_two_workers(source)
    sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
    tasks = list(itertools.islice(getattr(loader, sampler), 1))
    size = len(tasks[0]) if tasks and sampler == "batch_sampler" else 1
    if tasks and type(loader.batch_sampler) is BatchSampler:
        # From all over the dataset, as only one of its parts may be random.
        indices = list(itertools.islice(loader.batch_sampler.sampler, _MOST_INDICES))
        tasks = [[indices[(2 * n + 1) * len(indices) // (2 * size)] for n in range(size)]]
    length = max(_LEAST_BATCHES, _LEAST_SAMPLES // size)
    vars(loader).update({sampler: tasks * 4 * length, "in_order": True})
    loader.collate_fn = _Checksums(loader.collate_fn, length)
    series: dict[tuple[int, int], list[list[int]]] = {}
    for epoch in range(2):
        set_epoch(loader, epoch)
        results = list(loader)
        for worker in range(2):
            own = [result for number, result in results if number == worker]
            series[epoch, worker] = [own[:length], own[length:]]
    pairs = {"in every worker": ((0, 0), (0, 1)), "in every epoch": ((0, 0), (1, 0))}
    repeats = [where for where, (a, b) in pairs.items() if any(map(_repeats, series[a], series[b]))]
    least_workers = 1 if "in every epoch" in repeats else 2
    return [Finding(_finding(repeats, with_two_workers(source)), least_workers)] if repeats else []


def _repeats(first: list[int], second: list[int]) -> bool:
    chance = sum((count / len(first)) ** 2 for count in Counter(first).values()) ** len(first)
    return first == second and chance < _CHANCE


def _finding(repeats: list[str], loader: Any) -> str:
    paths = list(generators_of(loader.dataset, loader.collate_fn))
    cause = (
        f"Each worker gets a copy of {' and '.join(paths[:3])}, with the same state."
        if paths
        else "Each worker gets a copy of a generator that the trainer made, or sets a fixed seed."
    )
    return (
        f"The same random draws come {' and '.join(repeats)}. {cause} Draw from torch, `random` "
        "or NumPy's global generator, which the loader seeds anew. Or make the generator in "
        "worker_init_fn, as in np.random.default_rng(torch.utils.data.get_worker_info().seed)."
    )
