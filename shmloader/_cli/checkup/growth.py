"""Finds memory that grows, by running the loader for a few seconds on the same workers."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from shmloader._cli.checkup.probe import Finding, with_two_workers
from shmloader._dataset.size import why_copied
from shmloader._pool.diagnostics import TaskReader, describe_growth

# The run ends once the workers have not grown for the first, or after the second.
_SECONDS, _MOST_SECONDS = 4.0, 20.0
_MiB = 1 << 20


def _again_and_again(tasks: Iterable[Any]) -> Iterator[Any]:
    while first := list(itertools.islice(rest := iter(tasks), 1)):
        yield from itertools.chain(first, rest)


def find(source: Any) -> list[Finding]:
    loader = with_two_workers(source, persistent_workers=True)
    sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(loader)[sampler] = _again_and_again(getattr(loader, sampler))
    began = grew_at = size = 0.0
    counters = loader.multiprocessing_context._counters
    tasks = TaskReader(repr, why_copied=lambda: why_copied(loader.dataset))
    for _ in _again_and_again(loader):  # A stream ends, whatever its sampler does.
        if text := describe_growth(counters.statuses(), tasks):
            cure = "Keep no sample once it is returned, but in a cache whose size you have chosen."
            return [Finding(f"W{text[1:]} {cure}", 0)]
        now, earlier, size = time.monotonic(), size, counters.largest_worker_bytes()
        began, grew_at = began or now, now if size > earlier + _MiB else grew_at or now
        if now > min(grew_at + _SECONDS, began + _MOST_SECONDS):
            break
    return []
