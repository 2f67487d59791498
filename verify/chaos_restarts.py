"""A seeded chaos run for max_restarts: workers are killed at random, and no batch may change.

Each round runs a loader with random settings twice: on stock and undisturbed, and then on the ring
while a thread kills its workers. Every sample draws from all three global generators, and from
one of each kind that the dataset holds.

With --seeded, the loaders have a seed and their samples are slow, so workers are killed while they
load for each other. The run is also resumed at random steps, each time with other settings.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import faulthandler
import gc
import itertools
import json
import logging
import random
import signal
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from chaos import (
    HANG_SECONDS,
    Failure,
    KiB,
    MiB,
    drop_torchs_exit_hooks,
    first_epochs,
    footprint,
    pretend_accelerator,
    signal_child,
)
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import shmloader

EPOCHS, BATCHES = 3, 150
LARGEST_SAMPLE = 256 * KiB


class Samples:
    setup_seconds = 0.01  # So that kills also land in the sample that makes a generator.

    def __init__(self, length: int, size: int, seconds: float = 0.0001) -> None:
        # Without a sleep, a worker is hardly ever killed at a sample.
        self.length, self.size, self.seconds = length, size, seconds
        self.own: Any = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3)]
        self.lazy: torch.Generator | None = None
        self.rare: dict[int, random.Random] = {}  # These are made all through an epoch.

    def sample(self, index: int) -> Any:
        time.sleep(self.seconds)
        if self.lazy is None:
            self.lazy = torch.Generator().manual_seed(4)
            time.sleep(self.setup_seconds)
        own = sum(it.random() for it in self.own) + torch.rand(1, generator=self.lazy)
        if random.random() < 0.05:
            own += self.rare.setdefault(index % 5, random.Random(index)).random()
        return index, random.gauss(0, 1), np.random.rand(), torch.rand(self.size // 4), own


class Indexed(Samples, Dataset[Any]):
    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.sample(index)


class AtOnce(Indexed):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in random.sample(indices, len(indices))]


class Stream(Samples, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        info: Any = get_worker_info()
        length = random.randrange(self.length // 2, self.length) // info.num_workers
        return map(self.sample, range(length))


def checksum(batch: list[torch.Tensor]) -> int:
    return zlib.crc32(b"".join(column.numpy().tobytes() for column in batch))


class Killer:
    """Kills the workers of one iterator, from a thread. A successor first gets to catch up."""

    def __init__(self, batches: Any, rng: random.Random, counts: collections.Counter[str]) -> None:
        self.delivered = 0
        self._batches, self._rng, self._counts = batches, rng, counts
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self) -> None:
        last_kill: dict[int, int] = {}
        while not self._done.wait(self._rng.uniform(0, 0.02)):
            worker = self._rng.randrange(len(self._batches._workers))
            # Two kills at one sample are rightly an error. So let a successor pass those tasks.
            in_flight = self._batches._prefetch_factor * len(self._batches._workers)
            if self.delivered > last_kill.get(worker, -99) + 2 * in_flight:
                pid = self._batches._workers[worker].pid
                if pid and signal_child(pid, signal.SIGKILL):
                    last_kill[worker] = self.delivered
                    self._counts["kills"] += 1

    def close(self) -> None:
        self._done.set()
        self._thread.join()


def one_round(rng: random.Random, counts: collections.Counter[str]) -> None:
    kind: Any = rng.choice([Indexed, Indexed, AtOnce, Stream])
    batch_size, size = rng.randint(1, 4), rng.choice([64, 20 * KiB, LARGEST_SAMPLE])
    options: dict[str, Any] = {
        "num_workers": rng.randint(1, 3),
        "prefetch_factor": rng.randint(1, 2),
        "persistent_workers": rng.random() < 0.5,
        "shuffle": kind is not Stream,
    }
    spawned = not options["persistent_workers"] and rng.random() < 0.3
    on_the_ring: dict[str, Any] = {
        "pin_memory": rng.random() < 0.3,
        "ring_bytes": rng.choice([None, None, 64 * KiB, 4 * MiB]),
        "multiprocessing_context": "forkserver" if spawned else "fork",
        "max_restarts": 10**6,
    }
    lengths = [rng.choice([None, None, rng.randrange(1, BATCHES // 2)]) for _ in range(EPOCHS)]
    seed = rng.getrandbits(32)
    doing = f"{kind.__name__}, {batch_size=}, {size=}, {options | on_the_ring}, {lengths=}"

    def loader(**more: Any) -> Any:
        generator = torch.Generator().manual_seed(seed)
        dataset = kind(BATCHES * batch_size, size)
        return shmloader.make_loader(dataset, batch_size, generator=generator, **options, **more)

    faulthandler.dump_traceback_later(2 * HANG_SECONDS, exit=True)
    stock = loader(transport="stock", multiprocessing_context="fork")
    expected = [list(map(checksum, itertools.islice(stock, length))) for length in lengths]
    del stock
    ring = loader(**on_the_ring)
    for length, due in zip(lengths, expected, strict=True):
        batches, got, kept = iter(ring), [], []
        with contextlib.closing(Killer(batches, rng, counts)) as killer:
            for batch in itertools.islice(batches, length):
                got.append(checksum(batch))
                killer.delivered += 1
                if len(got) % 50 == 1:
                    kept.append(batch)
        if got != due or list(map(checksum, kept)) != due[::50]:
            raise Failure(f"the batches differ in {doing}")
        counts["batches"] += len(got)
        del batches, killer
    stats = shmloader.stats(ring)
    # In flight, kept, and held for a successor that was forked while the trainer had them.
    if stats.high_water_bytes > 40 * (batch_size * size + 16 * KiB):
        raise Failure(f"blocks have leaked, {stats.high_water_bytes} bytes in use, in {doing}")
    counts["restarts"] += stats.restarts
    counts[kind.__name__] += 1


def one_seeded_round(rng: random.Random, counts: collections.Counter[str]) -> None:
    batch_size, size = rng.randint(3, 8), rng.choice([64, 20 * KiB, LARGEST_SAMPLE])
    seed, length = rng.getrandbits(32), BATCHES // 3 * batch_size - 1

    def loader(seconds: float, **options: Any) -> Any:
        dataset = Indexed(length, size, seconds)
        # A seed does not reach a generator that is made after an epoch's first sample.
        dataset.rare = {number: random.Random(number) for number in range(5)}
        return shmloader.make_loader(dataset, batch_size, True, seed=seed, **options)

    faulthandler.dump_traceback_later(2 * HANG_SECONDS, exit=True)
    alone = loader(0)
    expected = [checksum(batch) for _ in range(EPOCHS) for batch in alone]
    got: list[int] = []
    state = loader(0).state_dict()
    while len(got) < len(expected):
        options: dict[str, Any] = {
            "num_workers": rng.randint(2, 6),
            "prefetch_factor": rng.choice([None, 1, 1]),
            "persistent_workers": rng.random() < 0.5,
            "pin_memory": rng.random() < 0.3,
            "ring_bytes": rng.choice([None, None, None, 4 * MiB]),
        }
        ring = loader(0.003, multiprocessing_context="fork", max_restarts=10**6, **options)
        ring.load_state_dict(json.loads(json.dumps(state)))
        if rng.random() < 0.5:  # The workers are then still at an epoch that the loop has left.
            other = state | {"epoch": state["epoch"] + 9, "position": 0}
            ring.load_state_dict(other)
            next(left := iter(ring))
            counts["kills"] += signal_child(left._workers[0].pid, signal.SIGKILL)
            ring.load_state_dict(state)
            del left
        stop_at = min(len(got) + rng.randint(1, 2 * BATCHES // 3), len(expected))
        while len(got) < stop_at:
            got.append(checksum(next(batches := iter(ring))))
            with contextlib.closing(Killer(batches, rng, counts)) as killer:
                for batch in itertools.islice(batches, stop_at - len(got)):
                    got.append(checksum(batch))
                    killer.delivered += 1
            del batches, killer
        if got != expected[: len(got)]:
            raise Failure(f"the batches differ with {batch_size=}, {size=}, {options}")
        state, stats = ring.state_dict(), shmloader.stats(ring)
        if stats.high_water_bytes > 40 * batch_size * (size + 16 * KiB):
            raise Failure(f"blocks have leaked, {stats.high_water_bytes} bytes, with {options}")
        counts["restarts"] += stats.restarts
        counts["shares of a batch"] += ring._shmloader_counters.read().record.totals["shares"]
        counts["resumes"] += 1
    counts["batches"] += len(got)


def settled_footprint() -> dict[str, int]:
    drop_torchs_exit_hooks()
    gc.collect()
    first_epochs(spawn=True)
    gc.collect()
    return footprint()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--restarts", type=int, default=1000, help="replace so many workers")
    parser.add_argument("--seeded", action="store_true", help="give the loaders a seed")
    args = parser.parse_args()
    run_round = one_seeded_round if args.seeded else one_round

    torch.set_num_threads(1)
    pretend_accelerator()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    logging.getLogger("shmloader").setLevel(logging.ERROR)
    gc.freeze()
    counts: collections.Counter[str] = collections.Counter()
    began = time.monotonic()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    before = settled_footprint()
    try:
        while counts["restarts"] < args.restarts:
            run_round(random.Random(f"{args.seed}/{counts['rounds']}"), counts)
            counts["rounds"] += 1
        # A thread is listed for a moment after its join.
        deadline = time.monotonic() + 5
        while (now := settled_footprint()) != before:
            if time.monotonic() > deadline:
                raise Failure(f"a leak: {before} became {now}")
    except BaseException:
        print(f"seed {args.seed} failed in round {counts['rounds']}", file=sys.stderr)
        raise
    finally:
        summary = dict(sorted(counts.items()), seconds=round(time.monotonic() - began))
        print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
