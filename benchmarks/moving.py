"""What device= costs the training thread for a batch, over streams that do nothing.

The plain calls are one `to` for each tensor, as in a loop on stock with pin_memory. On the device
`meta` they move no bytes. On `cpu` they copy the bytes, and so do ours, after staging them. Neither
says anything of a GPU's driver.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks import report
from benchmarks.gpu import tensors_of
from shmloader._cli.bench.measure import describe_host
from shmloader._cli.bench.table import Row, columns, number, title
from shmloader._cli.bench.workloads import WORKLOADS, Workload
from shmloader._device import runtime
from shmloader._device.mover import Mover

_BATCHES, _ROUNDS, _DISTINCT = 100, 15, 4
_TIMES_PLAIN, _PLUS_US = 2, 25


class _Idle:
    """A stream, an event and a device guard, none of which does anything."""

    def _nothing(self, *args: Any) -> None:
        pass

    __init__ = __enter__ = __exit__ = record = synchronize = wait_event = _nothing

    def query(self) -> bool:
        return True


class _IdleRuntime(runtime.TorchRuntime):
    def __init__(self, device: torch.device) -> None:
        current = _Idle()
        module = types.SimpleNamespace(Stream=_Idle, Event=_Idle, device=_Idle)
        module.current_stream, module.set_stream = lambda index: current, lambda stream: None
        super().__init__(device, module)

    def pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def _idle_streams(device: torch.device) -> Iterator[None]:
    opened = device, _IdleRuntime(device)
    with contextlib.ExitStack() as patches:
        patch = patches.enter_context
        patch(mock.patch.object(runtime, "open_device", lambda name: opened))
        patch(mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None))
        if device.type == "meta":  # Its kernel for this is written in Python, and has no work.
            patch(mock.patch.object(torch, "split_with_sizes_copy", lambda *args, out: None))
        yield


def _microseconds(move: Callable[[int], Any], batches: int) -> float:
    began = time.thread_time()
    for position in range(batches):
        move(position % _DISTINCT)
    return (time.thread_time() - began) / batches * 1e6


def _row(workload: Workload, device: torch.device, length: int) -> Row:
    dataset = workload.dataset(workload.pool(), _DISTINCT)
    loader = torch.utils.data.DataLoader(dataset, workload.batch_size, collate_fn=workload.collate)
    batches = list(loader)
    tensors = list(map(tensors_of, batches))
    later = [(batches * 2)[at + 1 : at + _DISTINCT] for at in range(_DISTINCT)]
    mover = Mover(str(device))

    def plain(at: int) -> Any:
        return [tensor.to(device, non_blocking=True, copy=True) for tensor in tensors[at]]

    def ours(at: int) -> Any:
        return mover.next_batch(lambda: batches[at], lambda: later[at])

    with _idle_streams(device):
        rounds = [[_microseconds(way, length) for way in (plain, ours)] for _ in range(1 + _ROUNDS)]
    mover.end_epoch()
    plain_us, device_us = map(statistics.median, zip(*rounds[1:], strict=True))
    return {
        "workload": workload.name,
        "device": device.type,
        "tensors": len(tensors[0]),
        "plain_us": plain_us,
        "device_us": device_us,
        "target_us": _TIMES_PLAIN * plain_us + _PLUS_US,
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.moving", description=__doc__)
    report.add_selection(parser, "--workloads", ["tabular", "tokens", "detection"])
    parser.add_argument("--batches", type=report.count, default=_BATCHES, help="in each round")
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    torch.set_num_threads(1)
    rows = [
        _row(WORKLOADS[name], torch.device(device), options.batches)
        for device in ("meta", "cpu")
        for name in options.workloads
    ]
    host = describe_host()
    options.out.write_text(json.dumps({"host": host, "results": rows}, indent=1) + "\n")
    header = ["workload", "device", "tensors", "plain calls, µs", "device=, µs", "target, µs", ""]
    lines = [
        [
            row["workload"],
            row["device"],
            str(row["tensors"]),
            *(number(row[key]) for key in ("plain_us", "device_us", "target_us")),
            "met" if row["device_us"] <= row["target_us"] else "missed",
        ]
        for row in rows
    ]
    print(f"{title(host)}\n\n{columns([header, *lines])}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
