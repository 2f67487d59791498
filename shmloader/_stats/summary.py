"""Turns a loader's counters into what `stats()` returns."""

from typing import Any

from shmloader._stats import SlowSample, Stats
from shmloader._stats.counters import Counters
from shmloader._stats.history import Record
from shmloader._stats.host import Host
from shmloader._stats.model import Model
from shmloader._stats.profile import Times
from shmloader._stats.verdict import Advice, judge

# With less of a loop's time than this, noise would decide.
_LEAST_SECONDS = 0.02


def model_of(counters: Counters, record: Record | None = None) -> Model | None:
    """None if there is too little to tell."""
    record = record or counters.history.record()
    latest, counts = record.latest, counters.counts()
    if latest["steps"] < 2 or not latest["tasks"] or Times.of(latest).total < _LEAST_SECONDS:
        return None
    batch_bytes = counts["bytes"] // (_batches(counts) or 1)
    return Model(record, Host.now(), counters.largest_worker_bytes(), batch_bytes)


def advise(counters: Counters, record: Record | None = None) -> Advice:
    record = record or counters.history.record()
    if model := model_of(counters, record):
        return judge(model, record.slowest, counters.counts()["streamed"] > 0)
    if not record.totals["batches"]:
        return Advice(None, "No batch has been received yet.")
    return Advice(None, "The loader has run too briefly to name a bottleneck.")


def _batches(counts: Any) -> int:
    return int(counts["zero_copy"] + counts["copied"] + counts["streamed"])


def summarize(counters: Counters, has_workers: bool) -> Stats:
    record = counters.history.record()
    times, advice = Times.of(record.totals), advise(counters, record)
    ring: dict[str, Any] = {"transport": "stock", "verdict": advice.text}
    if has_workers:
        counts = counters.counts()
        segment_bytes, high_water_bytes, worker_bytes = counters.sizes()
        ring |= dict(counts)
        ring |= {
            "transport": "ring",
            "batches": _batches(counts),
            "segment_bytes": segment_bytes,
            "high_water_bytes": high_water_bytes,
            "worker_bytes": worker_bytes,
            "wait_seconds": record.totals["waited"],
        }
    elif advice.bottleneck is None:
        ring["verdict"] = "The ring is not in use: this loader has no workers."
    return Stats(
        restarts=counters.restarts,
        bad_samples=tuple(counters.replaced),
        steps=record.totals["batches"],
        step_seconds=times.step,
        batch_wait_seconds=times.waiting,
        sampler_seconds=times.sampler,
        startup_seconds=times.startup,
        cpu_seconds=times.cpu,
        io_seconds=times.io,
        core_wait_seconds=times.core_wait,
        collate_seconds=times.collate,
        slowest_samples=tuple(SlowSample(*sample) for sample in record.slowest.items()),
        bottleneck=advice.bottleneck,
        **ring,
    )
