"""SharedList against a list: a worker's growth, and the time to read, build and store."""

from __future__ import annotations

import argparse
import functools
import io
import json
import pickle
import random
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import shmloader
from benchmarks import report
from benchmarks.fresh import run_fresh
from shmloader._cli.bench.measure import describe_host
from shmloader._cli.bench.table import columns, number, title
from shmloader._os import memory
from shmloader._os.linux.procfs import read_counters

_ANNOTATIONS, _WORKERS, _READS = 500_000, 4, 100_000
_MiB = 1 << 20


def _annotation(n: int) -> dict[str, Any]:
    boxes = [[n + 0.5 + k, n + 1.5, 30.0 + k, 40.0] for k in range(3)]
    return {"file": f"images/{n:012}.jpg", "id": n, "boxes": boxes, "labels": [n % 80, 1, 2]}


_ITEMS: dict[str, Callable[[int], Any]] = {
    "path and label": lambda n: (f"images/{n:012}.jpg", n % 1000),
    "annotation": _annotation,
    "array of 1 KiB": lambda n: np.full(256, n, np.float32),
    "tensor of 1 KiB": lambda n: torch.full((256,), n, dtype=torch.float32),
}
_WAYS_TO_STORE: dict[str, tuple[Any, Any]] = {
    "copying its bytes": (lambda it, file: file.write(bytes(it)), lambda file: file.read()),
    "pickle, protocol 5": (functools.partial(pickle.dump, protocol=5), pickle.load),
    "pickle, protocol 4": (functools.partial(pickle.dump, protocol=4), pickle.load),
    "torch.save": (torch.save, functools.partial(torch.load, weights_only=False)),
}


class _Annotations(torch.utils.data.Dataset[int]):
    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> int:
        return len(repr(self._items[index]))


def _own_memory(samples: list[int]) -> int:
    return memory.unshared_bytes()


def _growth(is_shared: bool) -> dict[str, float]:
    """In MiB: what the container takes in the trainer, and each worker's growth over an epoch."""
    warnings.filterwarnings("ignore", "shmloader")
    before = memory.unshared_bytes()
    annotations = map(_annotation, range(_ANNOTATIONS))
    items = shmloader.SharedList(annotations) if is_shared else list(annotations)
    pickled = sum(len(pickle.dumps(item, 5)) + 8 for item in items) if is_shared else 0
    size = pickled or memory.unshared_bytes() - before
    loader = shmloader.make_loader(
        _Annotations(items), 500, shuffle=True, num_workers=_WORKERS, collate_fn=_own_memory
    )
    readings: list[Any] = list(loader)
    grown = max(readings[-_WORKERS:]) - min(readings[:_WORKERS])
    return {"size": size / _MiB, "growth": grown / _MiB}


def _microseconds(function: Callable[[Any], Any], arguments: list[Any]) -> float:
    start = time.perf_counter()
    for argument in arguments:
        function(argument)
    return (time.perf_counter() - start) / len(arguments) * 1e6


def _read(name: str) -> dict[str, float]:
    """Both read the same items in one random order. The best of five turns each."""
    count = _READS // 10 if "KiB" in name else _READS
    items = list(map(_ITEMS[name], range(count)))
    shared, order = shmloader.SharedList(items), random.Random(0).sample(range(count), count)
    pickles = [pickle.dumps(item, 5) for item in items]
    turns = [
        (
            _microseconds(lambda index: shared[index], order),
            _microseconds(lambda index: pickle.loads(pickles[index]), order),
        )
        for _ in range(5)
    ]
    return dict(zip(("read", "pickle.loads"), map(min, zip(*turns, strict=True)), strict=True))


def _build_seconds(count: int) -> float:
    start = time.perf_counter()
    shared = shmloader.SharedList(map(_ITEMS["path and label"], range(count)))
    seconds = time.perf_counter() - start
    assert shared[-1] == _ITEMS["path and label"](count - 1)
    return seconds


def _storing(how: str) -> dict[str, float]:
    """A million annotations, to a file in memory and back."""
    shared, file = shmloader.SharedList(map(_annotation, range(10**6))), io.BytesIO()
    stored = memoryview(shared._parts[0].bytes) if how == "copying its bytes" else shared
    before, start = _peak_bytes(), time.perf_counter()
    _WAYS_TO_STORE[how][0](stored, file)
    figures = {"store, s": time.perf_counter() - start, "file, MiB": file.tell() / _MiB}
    figures["peak rise, MiB"] = (_peak_bytes() - before) / _MiB
    file.seek(0)
    start = time.perf_counter()
    loaded = _WAYS_TO_STORE[how][1](file)
    figures["load, s"] = time.perf_counter() - start
    assert loaded[-1] == stored[-1]
    return figures


def _peak_bytes() -> int:
    return read_counters("/proc/self/status")["VmHWM"] << 10


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shared_list", description=__doc__)
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    def fresh(function: Callable[[Any], Any], argument: object) -> Any:
        return run_fresh(functools.partial(function, argument), 600)

    growth = {name: fresh(_growth, name == "SharedList") for name in ("list", "SharedList")}
    reads = {name: fresh(_read, name) for name in _ITEMS}
    builds = {f"{n:,}": {"seconds": fresh(_build_seconds, n)} for n in (10**5, 10**6, 10**7)}
    tables = {
        f"{_ANNOTATIONS:,} annotations, MiB": growth,
        "one read, µs": reads,
        "items built": builds,
        "a million annotations": {how: fresh(_storing, how) for how in _WAYS_TO_STORE},
    }
    host = describe_host()
    options.out.write_text(json.dumps({"host": host, **tables}, indent=1) + "\n")
    print(title(host))
    for heading, rows in tables.items():
        lines = [[name, *map(number, row.values())] for name, row in rows.items()]
        print("\n" + columns([[heading, *next(iter(rows.values()))], *lines]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
