"""What seed= costs: for a sample, for a shuffle, and for a resume."""

from __future__ import annotations

import argparse
import functools
import sys
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import shmloader
from benchmarks import report
from benchmarks.fresh import run_fresh
from benchmarks.variants import race_variants, with_options
from shmloader._cli.bench.table import VALUES, Row, columns, number, timing
from shmloader._cli.bench.workloads import WORKLOADS
from shmloader._os.linux.procfs import read_counters
from shmloader._pool.board import Board
from shmloader._seeding.keys import Seeder

_NAMES = [name for name in WORKLOADS if name != "speech-empty"]
_MANY = 10_000_000
_TIMEOUT_SECONDS = 300


class _WithoutBoard:
    """A seeded loader whose workers each load the batches that torch gives them."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        with mock.patch.object(Board, "if_room", return_value=None):
            batches: Iterator[Any] = iter(self._loader)
        return batches


def _workload(name: str, rounds: int) -> Row:
    variants = {
        "ring": with_options(),
        "seed, no board": lambda make: _WithoutBoard(make(seed=0)),
        "seed": with_options(seed=0),
    }
    return race_variants(name, rounds, variants)


def _microseconds(call: Any) -> float:
    return min(timeit.repeat(call, number=5000, repeat=5)) / 5000 * 1e6


def _small_costs() -> Row:
    dataset: Any = range(_MANY)
    seeder, loader = Seeder(dataset, None), _shuffled(seed=0)
    alone = iter(shmloader.make_loader(dataset, None, seed=0))
    stock = iter(shmloader.make_loader(dataset, None, transport="stock"))
    return {
        "a batch of one sample with no workers, over stock's, µs": _microseconds(alone.__next__)
        - _microseconds(stock.__next__),
        "seeding a sample, µs": _microseconds(lambda: seeder.load(dataset, 5, 0)),
        "state_dict(), µs": _microseconds(loader.state_dict),
    }


def _shuffled(**options: Any) -> Any:
    samples: Any = range(_MANY)
    return shmloader.make_loader(samples, 64, shuffle=True, num_workers=2, **options)


def _shuffle_memory(label: str, **options: Any) -> Row:
    def kib(name: str) -> int:
        return read_counters(Path("/proc/self/status"))[name]

    loader = _shuffled(**options)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = kib("VmRSS")
    next(iter(loader))
    return {f"a shuffle of ten million samples {label}, MiB": (kib("VmHWM") - before) / 1024}


def _resume() -> Row:
    loader = _shuffled(seed=0)
    state = loader.state_dict() | {"position": _MANY * 9 // 10}
    began = time.perf_counter()
    loader.load_state_dict(state)
    next(batches := iter(loader))
    seconds = time.perf_counter() - began
    del batches
    return {"the first batch after a resume 90% into those, s": seconds}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.seeds", description=__doc__)
    report.add_selection(parser, "--workloads", _NAMES)
    parser.add_argument("--rounds", type=report.count, default=7, help="default: %(default)s")
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    def fresh(function: Any, *args: Any, **kwargs: Any) -> Any:
        return run_fresh(functools.partial(function, *args, **kwargs), _TIMEOUT_SECONDS, fork=True)

    costs = fresh(_small_costs) | fresh(_resume) | fresh(_shuffle_memory, "with a seed", seed=0)
    costs |= fresh(_shuffle_memory, "on stock", transport="stock")
    rows = [fresh(_workload, name, options.rounds) for name in options.workloads]
    header = ["workload", *rows[0]["contenders"], "seed / ring", "seed / no board", "values"]
    lines = [
        [
            row["workload"],
            *map(timing, row["contenders"].values()),
            report.ratio(row, "seed", "ring"),
            report.ratio(row, "seed", "seed, no board"),
            VALUES[row["values_match"]],
        ]
        for row in rows
    ]
    tables = [
        columns([[name, number(value)] for name, value in costs.items()]),
        "Milliseconds for a batch: median (fastest-slowest round)\n" + columns([header, *lines]),
    ]
    return report.finish(options.out, {"rounds": options.rounds, "costs": costs}, rows, tables)


if __name__ == "__main__":
    sys.exit(main())
