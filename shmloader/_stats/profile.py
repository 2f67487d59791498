"""A loader's measurements, sorted into the parts that `stats()` reports."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Times:
    """In seconds. The first five are the trainer's, and the rest are the sums of the workers'."""

    step: float
    waiting: float
    sampler: float
    startup: float
    receiving: float  # The part of `waiting` in which the trainer itself was at work.
    cpu: float
    io: float
    core_wait: float
    collate: float
    sending: float
    collate_io: float  # These two are parts of `collate`.
    collate_core_wait: float
    lost: float  # From the start of a worker's last task until its successor was ready.

    @staticmethod
    def of(totals: Counter[str]) -> "Times":
        def probed(part: str, what: str) -> float:
            share = max(totals[f"{part}_{what}"], 0) / (totals[f"{part}_probed"] or 1)
            return totals[part] * share

        samples, io, core_wait = (
            totals["samples"],
            probed("samples", "io"),
            probed("samples", "core_wait"),
        )
        waited = max(totals["waited"] - totals["waited_for_start"], 0)
        opening = min(totals["opening"], waited)
        waiting = max(waited - opening + totals["overhead"], 0)
        return Times(
            totals["step"],
            waiting,
            totals["sampler"],
            totals["startup"] + opening,
            min(totals["receiving"] + totals["overhead"], waiting),
            max(samples - io - core_wait, 0),
            io,
            core_wait,
            totals["collate"],
            totals["sending"],
            probed("collate", "io"),
            probed("collate", "core_wait"),
            totals["lost"],
        )

    @property
    def total(self) -> float:
        return self.step + self.waiting + self.sampler + self.startup
