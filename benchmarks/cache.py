"""SharedCache on a job that decodes JPEG files, against no cache and against other caches."""

from __future__ import annotations

import argparse
import functools
import io
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import shmloader
from benchmarks import report
from benchmarks.fresh import run_fresh
from shmloader._cli.bench.consumer import checksum
from shmloader._cli.bench.measure import describe_host, ms_per_batch
from shmloader._cli.bench.table import columns, number, title
from shmloader._cli.bench.workloads import WORKLOADS
from shmloader._os.linux.procfs import read_counters

_BATCH, _BATCHES, _WORKERS = 64, 12, 2
_COUNT = _BATCH * _BATCHES
_STORED_SIDE, _SIDE = 256, 224
_ON_WARM_PAGES = "SharedCache, on pages just freed"
_LOOKUPS = 50_000

Picture = np.ndarray[Any, Any]
Times = dict[str, list[float]]
Load = Callable[[int], Picture]


@functools.cache
def _files() -> list[bytes]:
    return WORKLOADS["jpeg"].pool()


def _decode(index: int) -> Image.Image:
    image = Image.open(io.BytesIO(_files()[index % len(_files())]))
    image.load()
    return image


def _resize(image: Image.Image) -> Picture:
    return np.array(image.resize((_STORED_SIDE, _STORED_SIDE), Image.Resampling.BILINEAR))


def _load(index: int) -> Picture:
    return _resize(_decode(index))


def _crop(picture: Picture) -> torch.Tensor:
    top, left = (random.randint(0, _STORED_SIDE - _SIDE) for _ in range(2))
    crop = torch.from_numpy(picture[top : top + _SIDE, left : left + _SIDE])
    return crop.permute(2, 0, 1).contiguous().float().div_(255)


class _Crops(Dataset[torch.Tensor]):
    def __init__(self, load: Load) -> None:
        self.load = load

    def __len__(self) -> int:
        return _COUNT

    def __getitem__(self, index: int) -> torch.Tensor:
        return _crop(self.load(index))


def _decode_alone(load: Load) -> _Crops:
    decode = shmloader.SharedCache(_decode, "8GiB")
    return _Crops(lambda index: _resize(decode(index)))


def _monai(load: Load) -> Any:
    from monai.data import CacheDataset
    from monai.transforms import Compose, Lambda

    # It caches the steps before the first plain function. Its other settings are the defaults.
    steps = Compose([Lambda(load, track_meta=False), _crop])
    return CacheDataset(range(_COUNT), steps, num_workers=_WORKERS, progress=False)


class _Contender(NamedTuple):
    dataset: Callable[[Load], Any]
    make_loader: Callable[..., Any] = shmloader.make_loader


def _cached(load: Load) -> _Crops:
    return _Crops(shmloader.SharedCache(load, "8GiB"))


_CONTENDERS = {
    "stock, no cache": _Contender(_Crops, DataLoader),
    "no cache": _Contender(_Crops),
    "SharedCache": _Contender(_cached),
    "list": _Contender(lambda load: _Crops([*map(load, range(_COUNT))].__getitem__)),
    "SharedCache, decode alone": _Contender(_decode_alone),
    "stock, SharedCache": _Contender(_cached, DataLoader),
    "MONAI CacheDataset": _Contender(_monai),
    "lru_cache": _Contender(lambda load: _Crops(functools.lru_cache(None)(load))),
}


def _first_epoch(name: str) -> tuple[Any, float]:
    """The loader, and ms for each batch. That includes making the dataset, which fills a list."""
    start, (dataset, make_loader) = time.perf_counter(), _CONTENDERS[name]
    options = {"persistent_workers": True, "generator": torch.Generator().manual_seed(0)}
    loader = make_loader(dataset(_load), _BATCH, True, num_workers=_WORKERS, **options)
    ms_per_batch(loader, None)
    return loader, (time.perf_counter() - start) / _BATCHES * 1000


def _in_turns(names: list[str], rounds: int) -> Iterator[str]:
    for turn in range(rounds):
        yield from names[:: -1 if turn % 2 else 1]


def _race(rounds: int) -> tuple[Times, Times, Times]:
    """First epochs, later ones, and later ones of the two fastest in turns of their own.

    Those two have short epochs, which the others' turns would leave each to start from idleness.
    """
    loaders, first = {}, {}
    for name in _CONTENDERS:
        loaders[name], ms = _first_epoch(name)
        first[name] = [ms]
    # A virtual machine may hand free pages to its host within seconds, and pay to get them back.
    # So the second cache of each round, which gets the pages of the first, is reported apart.
    for name in ["no cache", "no cache", "SharedCache", _ON_WARM_PAGES] * rounds:
        first.setdefault(name, []).append(_first_epoch(name.partition(",")[0])[1])
    later: Times = {name: [] for name in loaders}
    for name in _in_turns(list(loaders), rounds):
        later[name].append(ms_per_batch(loaders[name], None))
    sums = {name: list(map(checksum, islice(it, 2))) for name, it in loaders.items()}
    assert all(it == sums["stock, no cache"] for it in sums.values()), f"batches differ: {sums}"
    duel: Times = {"SharedCache": [], "list": []}
    for name in _in_turns(list(duel), 5 * rounds):
        duel[name].append(ms_per_batch(loaders[name], None))
    return first, later, duel


def _job_bytes() -> int:
    """Private PSS and page tables over this process and its workers, and each segment in full."""
    total, segments = 0, {}
    for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children())):
        total += read_counters(f"/proc/{pid}/smaps_rollup")["Pss_Anon"] << 10
        total += read_counters(f"/proc/{pid}/status")["VmPTE"] << 10
        for link in os.scandir(f"/proc/{pid}/fd"):
            if link.is_symlink() and "memfd:" in os.readlink(link):
                segments[link.stat().st_ino] = link.stat().st_blocks * 512
    return total + sum(segments.values())


def _memory(name: str, workers: int) -> int:
    """The job's growth. No batch is sent, so that the transport's memory does not blur it. To save
    time, each picture is a copy of one that has been decoded."""
    picture, before = _load(0), _job_bytes()
    dataset = _CONTENDERS[name].dataset(lambda _: picture.copy())
    loader = shmloader.make_loader(
        dataset, None, True, num_workers=workers, persistent_workers=True, collate_fn=len
    )
    for _ in range(4):
        list(loader)
    return _job_bytes() - before


def _memories(names: list[str], workers: int) -> dict[str, float]:
    """Over the pictures' own bytes, after four epochs, less the same job's with no cache."""

    def measure(name: str) -> int:
        return run_fresh(functools.partial(_memory, name, workers), 120, fork=True)

    base = measure("no cache")
    return {name: (measure(name) - base) / (_COUNT * _STORED_SIDE**2 * 3) for name in names}


def _small_entries(most: int) -> dict[str, dict[str, float]]:
    """One cache of integers, measured at each power of ten as it fills."""
    cache, rows, filled = shmloader.SharedCache(abs, "8GiB"), {}, 0
    for count in sorted({most, *(10**power for power in range(3, len(str(most))))}):
        start = time.perf_counter()
        for key in range(filled, count):
            cache(key)
        miss = (time.perf_counter() - start) / (count - filled)
        keys, filled = random.Random(0).choices(range(count), k=_LOOKUPS), count
        start = time.perf_counter()
        assert list(map(cache, keys)) == keys
        hit = (time.perf_counter() - start) / _LOOKUPS
        info = cache.cache_info()
        assert info.items == info.misses == count
        rows[f"{count:,}"] = {"hit, µs": hit * 1e6, "miss, µs": miss * 1e6}
        rows[f"{count:,}"]["bytes each"] = info.bytes / count
    return rows


def _spread(rounds: list[float]) -> str:
    return f"{number(statistics.median(rounds))} ({number(min(rounds))}-{number(max(rounds))})"


def _jpeg_job(rounds: int) -> tuple[dict[str, Any], str]:
    import monai  # noqa: F401 - So that no contender's figures include the import.

    _files()
    names = list(_CONTENDERS)
    caches = ["SharedCache", "list", "MONAI CacheDataset", "lru_cache"]
    memory = {workers: _memories(caches, workers) for workers in (_WORKERS, 8)}
    first, later, duel = _race(rounds)

    def ratio(times: Times, above: str, below: str) -> str:
        return number(statistics.median(times[above]) / statistics.median(times[below]))

    heads = [f"memory, {workers} workers" for workers in memory]
    lines = [["", "first epoch, ms", "later epoch, ms", "speedup", *heads]] + [
        [name, _spread(first[name]), _spread(later[name]), ratio(later, "stock, no cache", name)]
        + [number(sizes[name]) if name in sizes else "-" for sizes in memory.values()]
        for name in names
    ]
    text = (
        "Times are for one batch, on the ring unless named stock. Memory is over the contents.\n"
        f"{columns(lines)}\n\n"
        f"SharedCache over list, in turns of their own: {ratio(duel, 'SharedCache', 'list')}\n"
        f"Its first epoch over one with no cache: {ratio(first, 'SharedCache', 'no cache')}\n"
        f"The same, on pages that were just freed: {ratio(first, _ON_WARM_PAGES, 'no cache')}"
    )
    times = {"first_ms": first, "later_ms": later, "own_turns_ms": duel}
    return {**times, "memory_over_contents": memory}, text


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    parser.add_argument("--rounds", type=report.count, default=3)
    parser.add_argument("--entries", type=report.count, default=10**6, help="the most small ones")
    report.add_selection(parser, "--parts", ["jpeg", "entries"])
    options = parser.parse_args()
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)

    found: dict[str, Any] = {"host": describe_host()}
    print(title(found["host"]))
    if "jpeg" in options.parts:
        found["jpeg"], text = _jpeg_job(options.rounds)
        print(f"\n{text}", flush=True)
    if "entries" in options.parts:
        rows = found["entries"] = _small_entries(options.entries)
        lines = [[name, *map(number, row.values())] for name, row in rows.items()]
        print("\n" + columns([["entries", *next(iter(rows.values()))], *lines]))
    options.out.write_text(json.dumps(found, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
