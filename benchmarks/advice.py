"""Follows the advice of stats(), and races num_workers="auto" against each fixed count."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

import shmloader
from benchmarks import report
from benchmarks.fresh import run_fresh
from shmloader._cli.bench.consumer import read_every_byte
from shmloader._cli.bench.measure import describe_host
from shmloader._cli.bench.table import Row, columns, number, title
from shmloader._cli.bench.workloads import WORKLOADS
from shmloader._stats.counters import Counters
from shmloader._stats.host import Host
from shmloader._stats.summary import advise

_FIXED_COUNTS = [0, 1, 2, 4, 8, 16, 32, 64]
_ROUNDS = 5


def _burn(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@dataclass(frozen=True)
class Job(torch.utils.data.Dataset[Any]):
    """A dataset with costs planted in it, and the loop that reads it. Times are in seconds."""

    length: int = 800
    io: float = 0
    cpu: float = 0
    slow_share: float = 0  # Of samples, which take 50 times as long.
    strings: int = 0
    collate: float = 0
    sampler: float = 0
    start: float = 0
    step: float = 0
    burst: int = 1  # The loop takes so many batches for each step.
    settings: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, index: int) -> Any:
        if self.io:
            time.sleep(
                self.io * (50 if np.random.default_rng(index).random() < self.slow_share else 1)
            )
        _burn(self.cpu)
        return [{"token": n} for n in range(self.strings)] if self.strings else index

    def __len__(self) -> int:
        return self.length

    def _collate(self, samples: list[Any]) -> list[Any]:
        _burn(self.collate)
        return samples

    def loader(self) -> Any:
        settings: dict[str, Any] = {"num_workers": 2, "persistent_workers": True} | self.settings
        start = lambda _: time.sleep(self.start)  # noqa: E731
        return shmloader.make_loader(
            self,
            8,
            sampler=_Order(self),
            collate_fn=self._collate,
            worker_init_fn=start,
            **settings,
        )

    def epoch(self, loader: Any) -> float:
        start = time.perf_counter()
        for count, _ in enumerate(loader, 1):
            if self.step and count % self.burst == 0:
                time.sleep(self.step * self.burst)
        return time.perf_counter() - start


@dataclass(frozen=True)
class _Order:
    job: Job

    def __iter__(self) -> Iterator[int]:
        for index in range(self.job.length):
            _burn(self.job.sampler)
            yield index


_NO_WORKERS = {"num_workers": 0, "persistent_workers": False}
# Each job, and the edit that its advice asks for, if that is not a setting.
_JOBS: dict[str, tuple[Job, dict[str, Any]]] = {
    "reads take 4 ms": (Job(io=0.004, step=0.004), {}),
    "the same, with no workers": (Job(400, io=0.004, step=0.004, settings=_NO_WORKERS), {}),
    "decoding, on one worker": (Job(cpu=0.002, settings={"num_workers": 1}), {}),
    "decoding, on eight workers": (Job(cpu=0.004, settings={"num_workers": 8}), {"cpu": 0.002}),
    "slow collate": (Job(collate=0.03), {"collate": 0.015}),
    "5% of samples take 50 times as long": (
        Job(1600, io=0.001, slow_share=0.05, settings={"num_workers": 4}),
        {},
    ),
    "slow sampler": (Job(io=0.0008, sampler=0.0015), {"sampler": 0}),
    "workers take 0.5 s to start": (
        Job(io=0.001, start=0.5, settings={"persistent_workers": False}),
        {},
    ),
    "16,000 dicts in a batch": (Job(strings=2000), {"strings": 1000}),
    "16 batches for each step": (Job(1280, io=0.002, step=0.01, burst=16), {}),
}


def _median_epoch(epoch: Callable[[], float], rounds: int = 3) -> float:
    return statistics.median(epoch() for _ in range(rounds))


def _follow(name: str) -> Row:
    job, edit = _JOBS[name]
    loader = job.loader()
    before = _median_epoch(functools.partial(job.epoch, loader))
    advice = advise(Counters.of(loader).read(), Host.now())
    del loader
    job = replace(job, settings=job.settings | advice.settings, **({} if advice.settings else edit))
    after = _median_epoch(functools.partial(job.epoch, job.loader()))
    return {
        "job": name,
        "bottleneck": advice.bottleneck,
        "change": advice.settings or edit,
        "predicted": advice.gain,
        "measured": before / after,
        "verdict": advice.text,
    }


def _epoch(loader: Any) -> float:
    start = time.perf_counter()
    for batch in loader:
        read_every_byte(batch)
        if isinstance(loader.dataset, Job):
            time.sleep(loader.dataset.step)
    return time.perf_counter() - start


def _race(name: str) -> Row:
    """Automatic workers have had two epochs. Then all take turns, with default arguments."""
    torch.set_num_threads(1)
    dataset: Any = Job(1600, io=0.004, step=0.002)
    batch_size, counts = 8, _FIXED_COUNTS[2:]
    if workload := WORKLOADS.get(name):
        dataset = workload.dataset(workload.pool(), workload.batches)
        batch_size, counts = workload.batch_size, _FIXED_COUNTS[:5]
    loaders = {n: shmloader.make_loader(dataset, batch_size, num_workers=n) for n in counts}
    seconds: dict[Any, list[float]] = {n: [] for n in ("auto", *counts)}
    chosen = []
    for _ in range(_ROUNDS):
        automatic = shmloader.make_loader(dataset, batch_size, num_workers="auto")
        seconds["auto"].append([_epoch(automatic) for _ in range(3)][-1])
        chosen.append(automatic.num_workers)
        for count, loader in loaders.items():
            seconds[count].append(_epoch(loader))
    medians = {count: statistics.median(times) for count, times in seconds.items()}
    best = min(counts, key=medians.__getitem__)
    return {
        "job": name,
        "chosen": chosen,
        "best": best,
        "ratio": medians["auto"] / medians[best],
        "seconds": seconds,
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    report.add_selection(parser, "--parts", ["advice", "auto"])
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    def rows(part: str, measure: Callable[[str], Row], names: Any) -> list[Row]:
        chosen = names if part in options.parts else ()
        return [run_fresh(functools.partial(measure, name), 600) for name in chosen]

    followed, raced = (
        rows("advice", _follow, _JOBS),
        rows("auto", _race, ("I/O", "jpeg", "tabular")),
    )
    host = describe_host()
    options.out.write_text(
        json.dumps({"host": host, "advice": followed, "auto": raced}, indent=1) + "\n"
    )
    first = [
        [
            it["job"],
            str(it["bottleneck"]),
            str(it["change"]),
            number(it["predicted"]),
            number(it["measured"]),
        ]
        for it in followed
    ]
    second = [[it["job"], str(it["chosen"]), str(it["best"]), number(it["ratio"])] for it in raced]
    print(title(host), end="\n\n")
    print(columns([["job", "bottleneck", "change", "predicted", "measured"], *first]), end="\n\n")
    print(
        columns(
            [["job", "third epoch's workers", "best fixed count", "time / the best's"], *second]
        )
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
