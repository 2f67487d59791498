"""Turns a loader's counters into what `stats()` returns."""

from collections import Counter
from typing import Any

from shmloader._slowest import slowest_of
from shmloader._stats import SlowSample, Stats
from shmloader._stats.advice import Advice
from shmloader._stats.counters import Counters, Reading
from shmloader._stats.host import Host
from shmloader._stats.model import Model
from shmloader._stats.profile import Times
from shmloader._stats.verdict import judge

# With less of a loop's time than this, noise would decide.
_LEAST_SECONDS = 0.02


def model_of(reading: Reading, host: Host) -> Model | None:
    """None if there is too little to tell."""
    record, counts = reading.record, reading.counts
    latest = record.latest
    if latest["steps"] < 2 or not (latest["tasks"] and latest["batches"]):
        return None
    if Times.of(latest).total < _LEAST_SECONDS:
        return None
    return Model(record, host, reading.worker_bytes, counts["bytes"] // (_batches(counts) or 1))


def advise(reading: Reading, host: Host) -> Advice:
    if model := model_of(reading, host):
        return judge(model, is_streamed=reading.counts["streamed"] > 0)
    if not reading.record.totals["batches"]:
        when = "since then" if reading.mark["totals"].get("batches") else "yet"
        return Advice(None, f"No batch has been received {when}.")
    return Advice(None, "The loader has run too briefly to name a bottleneck.")


def _batches(counts: Counter[str]) -> int:
    return counts["zero_copy"] + counts["copied"] + counts["streamed"]


def summarize(counters: Counters, has_workers: bool, reading: Reading | None = None) -> Stats:
    """With no `reading`, of all that the counters have seen."""
    reading = reading or counters.read()
    record, advice = reading.record, advise(reading, Host.now())
    times = Times.of(record.totals)
    ring: dict[str, Any] = {"transport": "stock", "verdict": advice.text}
    if has_workers:
        segment_bytes, high_water_bytes, worker_bytes = counters.sizes()
        ring |= dict(reading.counts)
        ring |= {
            "transport": "ring",
            "batches": _batches(reading.counts),
            "segment_bytes": segment_bytes,
            "high_water_bytes": high_water_bytes,
            "worker_bytes": worker_bytes,
            "wait_seconds": record.totals["waited"],
        }
    elif advice.bottleneck is None:
        ring["verdict"] = "The ring is not in use: this loader has no workers."
    stats = Stats(
        restarts=reading.restarts,
        bad_samples=reading.replaced,
        steps=record.totals["batches"],
        step_seconds=times.step,
        batch_wait_seconds=times.waiting,
        sampler_seconds=times.sampler,
        startup_seconds=times.startup,
        cpu_seconds=times.cpu,
        io_seconds=times.io,
        core_wait_seconds=times.core_wait,
        collate_seconds=times.collate,
        slowest_samples=tuple(SlowSample(it.sample, it.seconds) for it in slowest_of(record.notes)),
        bottleneck=advice.bottleneck,
        **ring,
    )
    vars(stats)["_lost_seconds"] = times.lost
    return stats
