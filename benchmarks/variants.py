"""Races variants of the ring on one workload, with two persistent workers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

import shmloader
from shmloader._cli.bench.measure import race
from shmloader._cli.bench.table import Row
from shmloader._cli.bench.workloads import WORKLOADS

Variant = Callable[[Callable[..., Any]], Any]  # Gets a function from options to a loader.


def with_options(**options: Any) -> Variant:
    return lambda make: make(**options)


def race_variants(name: str, rounds: int, variants: Mapping[str, Variant]) -> Row:
    """The values of each are compared with those of the variant named "ring"."""
    torch.set_num_threads(1)
    workload = WORKLOADS[name]
    make = functools.partial(
        shmloader.make_loader,
        workload.dataset(workload.pool(), workload.batches),
        workload.batch_size,
        collate_fn=workload.collate,
        num_workers=2,
        persistent_workers=True,
    )
    contenders = {label: functools.partial(it, make) for label, it in variants.items()}
    results = race(contenders, rounds=rounds, progress=lambda _: None, details=False, twice=True)
    return {
        "workload": name,
        "values_match": all(it.checksums == results["ring"].checksums for it in results.values()),
        "contenders": {label: result.as_json() for label, result in results.items()},
    }
