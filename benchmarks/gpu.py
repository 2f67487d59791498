"""Batches on their way to a GPU: device=, and pin_memory on the ring, against stock's."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

import shmloader
from benchmarks import report
from benchmarks.fresh import Unfinished, run_fresh
from shmloader._cli.bench.measure import describe_host
from shmloader._cli.bench.table import Row, columns, number, title
from shmloader._cli.bench.workloads import WORKLOADS, Workload

_BARE, _STOCK, _RING, _DEVICE = (
    "bare pinned copy",
    "stock, pin_memory",
    "ring, pin_memory",
    "device=",
)
_ROUNDS, _ROUND_SECONDS = 3, 0.5
# For one workload and number of workers, and for all: `make test-gpu` has 8 minutes.
_CASE_SECONDS, _ALL_SECONDS = 30, 240
_LEAST_OF_BARE, _MOST_CPU_MS = 0.9, 0.3  # For images with device=.


def _transition(number: int) -> Any:
    return {
        "pixels": torch.randint(256, (4, 84, 84), dtype=torch.uint8),
        "state": torch.rand(64),
        "action": torch.rand(8),
        "reward": torch.rand(()),
    }


def _as_tensor_dict(samples: list[Any]) -> Any:
    stacked = torch.utils.data.default_collate(samples)
    return importlib.import_module("tensordict").TensorDict(stacked, batch_size=[len(samples)])


_WORKLOADS = {name: WORKLOADS[name] for name in ("images", "tokens", "detection")}
_WORKLOADS["tensordict"] = Workload(
    "tensordict", 128, 160, _transition, lambda entry, index: entry, _as_tensor_dict
)


def tensors_of(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    items = batch.values() if hasattr(batch, "values") else batch
    return [tensor for item in items for tensor in tensors_of(item)]


def _to(batch: Any, device: str) -> Any:
    """What a training loop does without device=."""
    if isinstance(batch, dict):
        return {key: _to(item, device) for key, item in batch.items()}
    if isinstance(batch, (list, tuple)):
        return [_to(item, device) for item in batch]
    return batch.to(device, non_blocking=True)


def _measure(batches: Iterator[Any], most: int, device: str) -> Row:
    """`batches` are on the device. The first round is left out: pipelines fill in it."""

    def clock() -> float:
        if device != "cpu":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    ms, cpu_ms = [], []
    next(batches)
    for _ in range(1 + _ROUNDS):
        began, cpu_began, count = clock(), time.thread_time(), 0
        while count < most and time.perf_counter() < began + _ROUND_SECONDS:
            next(batches)
            count += 1
        cpu_ms.append((time.thread_time() - cpu_began) / count * 1000)
        ms.append((clock() - began) / count * 1000)
    return {"ms_per_batch": statistics.median(ms[1:]), "cpu_ms": statistics.median(cpu_ms[1:])}


def _rows(workload: Workload, workers: int, device: str) -> list[Row]:
    # Each way ends long before the dataset does.
    dataset = workload.dataset(workload.pool(), 10**6)
    make = functools.partial(
        shmloader.make_loader, dataset, workload.batch_size, collate_fn=workload.collate
    )
    pins = device != "cpu"
    ready = list(itertools.islice(make(pin_memory=pins), 4))
    size = statistics.mean(sum(it.nbytes for it in tensors_of(batch)) for batch in ready)
    sources = {
        _BARE: itertools.cycle(ready),
        _STOCK: make(num_workers=workers, pin_memory=pins, transport="stock", timeout=10),
        _RING: make(num_workers=workers, pin_memory=pins),
        _DEVICE: make(num_workers=workers, device=device),
    }
    move, rows = functools.partial(_to, device=device), []
    for way, source in sources.items():
        row: Row = {"workload": workload.name, "workers": workers, "way": way}
        try:
            batches = iter(source) if way == _DEVICE else map(move, source)
            row |= _measure(batches, 4 * workload.batches, device)
            row["gb_per_s"] = size / row["ms_per_batch"] / 1e6
        except RuntimeError as error:  # As when /dev/shm is too small for stock.
            row["error"] = str(error).partition("\n")[0]
        batches = iter(())  # Ends these workers before the next ones start.
        rows.append(row)
    return rows


def _verdict(row: Row, case: dict[str, Row]) -> str:
    """`case` has the rows of the same workload and workers, by their way."""
    if row["way"] in (_BARE, _STOCK):
        return ""
    stock_ms = case[_STOCK].get("ms_per_batch", float("inf"))
    missed = ["stock's speed"] * (row["ms_per_batch"] > stock_ms)
    if (row["way"], row["workload"]) == (_DEVICE, "images"):
        missed += ["bandwidth"] * (
            row["gb_per_s"] < _LEAST_OF_BARE * case[_BARE].get("gb_per_s", 0)
        )
        missed += ["CPU"] * (row["cpu_ms"] >= _MOST_CPU_MS)
    return f"missed {', '.join(missed)}" if missed else "met"


def _lines(rows: list[Row]) -> Iterator[list[str]]:
    case = {row["way"]: row for row in rows}
    for row in rows:
        cells = [row["workload"], str(row["workers"]), row["way"]]
        if "error" in row:
            print(f"{', '.join(cells)}: {row['error']}", file=sys.stderr)
            yield [*cells, "-", "-", "-", "failed"]
        else:
            figures = (number(row[key]) for key in ("ms_per_batch", "gb_per_s", "cpu_ms"))
            yield [*cells, *figures, _verdict(row, case)]


def _run_cases(cases: list[tuple[str, int]], device: str) -> Iterator[list[Row]]:
    deadline = time.monotonic() + _ALL_SECONDS
    for name, workers in cases:
        try:
            if (seconds := min(_CASE_SECONDS, deadline - time.monotonic())) <= 0:
                raise Unfinished(f"the benchmark's {_ALL_SECONDS} s are over")
            # This process has not started CUDA, so a forked one can.
            job = functools.partial(_rows, _WORKLOADS[name], workers, device)
            yield run_fresh(job, seconds, fork=True)
        except Unfinished as error:
            yield [{"workload": name, "workers": workers, "way": "all", "error": str(error)}]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    report.add_selection(parser, "--workloads", _WORKLOADS)
    report.add_selection(parser, "--workers", ["2", "4", "8", "16"])
    parser.add_argument("--device", default="cuda", help="cpu only tries this program out")
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    torch.set_num_threads(1)
    if "tensordict" in options.workloads and not importlib.util.find_spec("tensordict"):
        print("tensordict is not installed, so that workload is left out", file=sys.stderr)
        options.workloads.remove("tensordict")
    cases = [(name, int(workers)) for workers in options.workers for name in options.workloads]
    results = list(_run_cases(cases, options.device))
    results.sort(key=lambda rows: options.workloads.index(rows[0]["workload"]))
    rows = [row for case in results for row in case]
    name = "cpu" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    host = describe_host() | {"device": name}
    options.out.write_text(json.dumps({"host": host, "results": rows}, indent=1) + "\n")
    header = ["workload", "workers", "way", "ms a batch", "GB/s", "thread's CPU ms", "targets"]
    table = columns([header, *(line for case in results for line in _lines(case))])
    print(f"{title(host)}, {name}\n\n{table}\n")
    print(
        "The CPU time is the training thread's alone. The target is stock's speed.\n"
        f"Images with device= must also reach {_LEAST_OF_BARE:.0%} of a bare copy, "
        f"in {_MOST_CPU_MS} ms of CPU."
    )
    return int(any("error" in row and row["way"] != _STOCK for row in rows))


if __name__ == "__main__":
    sys.exit(main())
