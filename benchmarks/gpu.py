"""Images on their way to a GPU: device= on both its paths, against stock with pin_memory."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch

import shmloader
from benchmarks import report
from benchmarks.fresh import Unfinished, run_fresh
from shmloader._cli.bench.measure import describe_host
from shmloader._cli.bench.table import Row, columns, number, title
from shmloader._cli.bench.workloads import WORKLOADS

_IMAGES = WORKLOADS["images"]
_BATCHES, _ROUNDS = 120, 3
_WAYS = ["staged"]  # Those that have targets.
_SECONDS = 75  # For one number of workers.
_LEAST_OF_BARE, _MOST_CPU_MS = 0.9, 0.3


def _measure(batches: Iterable[Any], length: int, device: str) -> Row:
    """The CPU time is the whole trainer's, so it includes any thread that copies for it.

    An epoch's first third is left out: pipelines fill in it.
    """
    rates, cpu_ms, skipped = [], [], length // 3
    for _ in range(1 + _ROUNDS):
        for position, batch in enumerate(batches, 1):
            images = batch[0].to(device, non_blocking=True)
            if position == skipped:
                images.sum().item()  # Waits for the copies so far.
                began, cpu_began = time.perf_counter(), time.process_time()
            elif position == length:
                cpu_ms.append((time.process_time() - cpu_began) / (length - skipped) * 1000)
                images.sum().item()
                seconds = time.perf_counter() - began
                rates.append(images.nbytes * (length - skipped) / seconds / 1e9)
    return {"gb_per_s": statistics.median(rates[1:]), "cpu_ms": statistics.median(cpu_ms[1:])}


def _rows(workers: int, device: str, batches: int) -> list[Row]:
    torch.set_num_threads(1)
    measure = functools.partial(_measure, length=batches, device=device)
    dataset = _IMAGES.dataset(_IMAGES.pool(), batches)
    make = functools.partial(
        shmloader.make_loader,
        dataset,
        _IMAGES.batch_size,
        num_workers=workers,
        persistent_workers=True,
    )
    pins = device != "cpu"
    one = torch.empty(_IMAGES.batch_size, 3, 224, 224, pin_memory=pins)
    results = {"bare pinned copy": measure([[one]] * batches)}
    try:
        results["stock"] = measure(make(transport="stock", pin_memory=pins, timeout=30))
    except RuntimeError as error:  # As when /dev/shm is small.
        print(f"stock failed with {workers} workers: {error}", file=sys.stderr)
    results["staged"] = measure(make(device=device))
    bare = results["bare pinned copy"]["gb_per_s"]
    return [
        {"workers": workers, "way": way, **it, "of_bare": it["gb_per_s"] / bare}
        for way, it in results.items()
    ]


def _verdict(row: Row) -> str:
    if row["way"] not in _WAYS:
        return ""
    missed = ["bandwidth"] * (row["of_bare"] < _LEAST_OF_BARE)
    missed += ["CPU"] * (row["cpu_ms"] >= _MOST_CPU_MS)
    return f"missed {' and '.join(missed)}" if missed else "met"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    report.add_selection(parser, "--workers", ["2", "4", "8", "16"])
    parser.add_argument("--device", default="cuda", help="cpu only tries this program out")
    parser.add_argument("--batches", type=report.count, default=_BATCHES)
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    rows = []
    for workers in map(int, options.workers):
        job = functools.partial(_rows, workers, options.device, max(options.batches, 3))
        try:
            rows += run_fresh(job, _SECONDS)
        except Unfinished as error:
            print(f"no figures for {workers} workers: {error}", file=sys.stderr)
    is_cuda = options.device.startswith("cuda")
    host = describe_host() | {"device": torch.cuda.get_device_name() if is_cuda else options.device}
    options.out.write_text(json.dumps({"host": host, "results": rows}, indent=1) + "\n")
    header = ["way", "workers", "GB/s", "of a bare copy", "trainer's CPU ms for a batch", "targets"]
    lines = [
        [
            row["way"],
            str(row["workers"]),
            number(row["gb_per_s"]),
            f"{row['of_bare']:.0%}",
            number(row["cpu_ms"]),
            _verdict(row),
        ]
        for row in rows
    ]
    print(f"{title(host)}, {host['device']}\n\n{columns([header, *lines])}")
    print(f"\nThe targets are {_LEAST_OF_BARE:.0%} of a bare copy, and {_MOST_CPU_MS} ms.")
    return int(sum(row["way"] in _WAYS for row in rows) < len(_WAYS) * len(options.workers))


if __name__ == "__main__":
    sys.exit(main())
