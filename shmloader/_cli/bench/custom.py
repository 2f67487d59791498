"""The user's own dataset or DataLoader, on the ring and on stock."""

import functools
from typing import Any

from shmloader._cli.bench.measure import Progress, checksums, race
from shmloader._cli.bench.standard import summarize
from shmloader._cli.target import variant, with_a_seed

_DEFAULT_BATCHES = 100


def run_custom(
    target: str,
    source: Any,
    workers: int,
    batch_size: int,
    batches: int | None,
    rounds: int,
    progress: Progress,
) -> dict[str, Any]:
    limit = batches or _DEFAULT_BATCHES
    make = functools.partial(variant, source, batch_size, workers=workers)
    stock, ring = functools.partial(make, "stock"), functools.partial(make, "ring")
    contenders: dict[str, Any] = {"stock": stock, "ring": ring}
    if with_a_seed(source, batch_size, workers) is not None:
        contenders["seed"] = functools.partial(with_a_seed, source, batch_size, workers)
    results = race(contenders, rounds=rounds, progress=progress, limit=limit)
    seeded = results.pop("seed", None)  # Its draws are not stock's, so its values are not compared.
    row: dict[str, Any] = {
        "workload": target,
        "workers": workers,
        "persistent_workers": workers > 0 and getattr(source, "persistent_workers", True),
        "batches": max(len(result.checksums) for result in results.values()),
    } | summarize(results, "stock")
    if row["values_match"] is False and checksums(stock(), limit) != results["stock"].checksums:
        row["values_match"] = None  # Stock does not agree with itself.
    if seeded:
        row["contenders"]["seed"] = seeded.as_json()
    return row | {"verdict": _verdict(row) + _gain_by_a_seed(row["contenders"])}


def _gain_by_a_seed(results: dict[str, Any]) -> str:
    ring, seeded = results["ring"], results.get("seed", {})
    if "rounds_ms" not in ring or "rounds_ms" not in seeded:
        return ""
    gain = ring["ms_per_batch"] / seeded["ms_per_batch"]
    if gain < 1.1 or max(seeded["rounds_ms"]) >= min(ring["rounds_ms"]):
        return ""
    return f" With seed=, the ring is {gain:.1f}x as fast as without."


def _verdict(row: dict[str, Any]) -> str:
    stock, ring = row["contenders"]["stock"], row["contenders"]["ring"]
    if "error" in ring:
        return "The ring fails on this data" + (", as does stock." if "error" in stock else ".")
    if "error" in stock:
        return "Stock fails here, and the ring works."
    values = {
        True: "The batches match.",
        False: "THE BATCHES DIFFER.",
        None: "The batches cannot be compared, as two seeded runs of stock differ too.",
    }[row["values_match"]]
    if row.get("workers") == 0:
        return f"With no workers there is no transport, so both run the same code. {values}"
    # A gain must stand clear of the spread of both.
    if row["speedup"] >= 1.1 and max(ring["rounds_ms"]) < min(stock["rounds_ms"]):
        return f"The ring is {row['speedup']:.1f}x as fast as stock. {values}"
    if row["speedup"] <= 0.9 and min(ring["rounds_ms"]) > max(stock["rounds_ms"]):
        return f"The ring is slower here: {row['speedup']:.2f}x the speed of stock. {values}"
    return (
        f"The ring gains nothing here beyond noise ({row['speedup']:.2f}x): "
        f"the time goes into loading, not into transport. {values}"
    )
