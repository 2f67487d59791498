"""Whole jobs in which it matters who loads which sample."""

from __future__ import annotations

import argparse
import functools
import io
import itertools
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import shmloader
from benchmarks import report
from benchmarks.fresh import run_fresh
from benchmarks.peers import dealers
from shmloader._cli.bench.consumer import read_every_byte
from shmloader._cli.bench.table import Row, columns, number
from shmloader._cli.bench.workloads import WORKLOADS, Pooled
from shmloader._os.linux.procfs import read_counters

_WORKERS = 16
_TIMEOUT_SECONDS = 300


class _Sleeping:
    def __init__(self, seconds: list[float], pool: list[torch.Tensor] | None = None) -> None:
        self.seconds, self.pool = seconds, pool or [torch.zeros(32)]

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds[index])
        return self.pool[index % len(self.pool)], index


def _uneven() -> _Sleeping:
    slow = set(random.Random(0).sample(range(3200), 64))
    return _Sleeping([0.25 if index in slow else 0.005 for index in range(3200)])


def _slow_stretch() -> _Sleeping:
    return _Sleeping([0.1 if index // 16 % 32 == 31 else 0.005 for index in range(3200)])


def _mixed_jpeg() -> Pooled:
    """Most files are 500 by 375. One in 32 has 36 times as many pixels, and one in 8 a ninth."""
    from PIL import Image

    usual = WORKLOADS["jpeg"].pool()

    def scaled(factor: float) -> bytes:
        size = round(500 * factor), round(375 * factor)
        Image.open(io.BytesIO(usual[0])).resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    files = [
        *[scaled(6)] * 20,
        *[scaled(1 / 3)] * 80,
        *itertools.islice(itertools.cycle(usual), 540),
    ]
    random.Random(0).shuffle(files)
    return Pooled(files, WORKLOADS["jpeg"].load, len(files))


@dataclass(frozen=True)
class Job:
    make: Callable[[], Any]
    batch_size: int
    workers: int = _WORKERS
    step_seconds: float = 0.0  # With a step, the figure is the memory.


JOBS = {
    "short-epoch": Job(lambda: _Sleeping([0.02] * 320), 64),
    "uneven": Job(_uneven, 16),
    "slow-stretch": Job(_slow_stretch, 16),
    "slow-step": Job(lambda: _Sleeping([0.004] * 2560, WORKLOADS["images"].pool()), 64, 16, 0.15),
    "mixed-jpeg": Job(_mixed_jpeg, 16, workers=2),
}


def _ours(dataset: Any, batch_size: int, workers: int, **options: Any) -> Iterable[Any]:
    options |= {"num_workers": workers, "persistent_workers": True}
    return shmloader.make_loader(dataset, batch_size, **options)


CONTENDERS: dict[str, Callable[[Any, int, int], Iterable[Any]]] = {
    "stock": functools.partial(_ours, transport="stock"),
    "ring": _ours,
    "seed": functools.partial(_ours, seed=0),
    "in_order=False": functools.partial(_ours, transport="stock", in_order=False),
    "SPDL": dealers.spdl,
    "torchdata": dealers.TorchdataThreads,
    "Grain": dealers.grain_threads,
}


class _PeakMemory(threading.Thread):
    """The rise in the host's private and shared memory, so nothing else may run."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._before, self.peak = self._used(), 0
        self.start()

    @staticmethod
    def _used() -> int:
        counters = read_counters(Path("/proc/meminfo"))
        return (counters["AnonPages"] + counters["Shmem"]) * 1024

    def run(self) -> None:
        while True:
            self.peak = max(self.peak, self._used() - self._before)
            time.sleep(0.005)


def _measure(name: str, contender: str, rounds: int) -> Row:
    torch.set_num_threads(1)
    job = JOBS[name]
    loader = CONTENDERS[contender](dataset := job.make(), job.batch_size, job.workers)
    memory = _PeakMemory() if job.step_seconds else None
    firsts, epochs, is_in_order = [], [], True
    for _ in range(1 if memory else rounds):
        began = time.perf_counter()
        indices: list[int] = []
        for batch in loader:
            if not indices:
                firsts.append(time.perf_counter() - began)
            read_every_byte(batch)
            indices += batch[1].tolist()
            if memory:
                time.sleep(job.step_seconds)
        epochs.append(time.perf_counter() - began)
        assert sorted(indices) == list(range(len(dataset)))
        is_in_order &= indices == sorted(indices)
    row = {"epochs_seconds": epochs, "first_batches_seconds": firsts, "in_order": is_in_order}
    if memory:
        row["peak_bytes"] = memory.peak
    elif isinstance(dataset, _Sleeping):
        row["ideal_seconds"] = sum(dataset.seconds) / job.workers
        row["ideal_first_seconds"] = sum(dataset.seconds[: job.batch_size]) / job.workers
    return row


def _figures(name: str, result: Row) -> dict[str, float]:
    epoch = statistics.median(result["epochs_seconds"])
    if "peak_bytes" in result:
        return {f"{name}, MiB": result["peak_bytes"] / 2**20, f"{name}, s": epoch}
    if "ideal_seconds" not in result:
        return {f"{name}, s": epoch}
    first = statistics.median(result["first_batches_seconds"]) / result["ideal_first_seconds"]
    firsts = {"first batch / ideal": first} if name == "short-epoch" else {}
    return firsts | {f"{name} / ideal": epoch / result["ideal_seconds"]}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dealing", description=__doc__)
    report.add_selection(parser, "--jobs", JOBS)
    report.add_selection(parser, "--contenders", CONTENDERS)
    parser.add_argument("--rounds", type=report.count, default=3, help="default: %(default)s")
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    rows, lines = [], [["job", *options.contenders]]
    for name in options.jobs:
        print(name, file=sys.stderr)
        runs = {
            it: functools.partial(_measure, name, it, options.rounds) for it in options.contenders
        }
        results = {it: run_fresh(run, _TIMEOUT_SECONDS, fork=True) for it, run in runs.items()}
        is_right = all(results[it]["in_order"] for it in results if it != "in_order=False")
        rows.append({"workload": name, "values_match": is_right, "contenders": results})
        figures = [_figures(name, result) for result in results.values()]
        lines += [[label, *(number(it[label]) for it in figures)] for label in figures[0]]
    orders = ([row["contenders"][it]["in_order"] for row in rows] for it in options.contenders)
    lines.append(["kept the order", *("yes" if all(kept) else "no" for kept in orders)])
    return report.finish(options.out, {"rounds": options.rounds}, rows, [columns(lines)])


if __name__ == "__main__":
    sys.exit(main())
