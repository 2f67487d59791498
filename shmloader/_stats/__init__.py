"""What `stats()` returns. Stored results name this module, so the classes stay here."""

import html
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from shmloader._indices import FirstIndices
from shmloader._sizes import format_size

Bottleneck = Literal[
    "training", "io", "cpu", "collate", "straggler", "sampler", "startup", "transport"
]


@dataclass(frozen=True)
class BadSample:
    index: Any
    cause: str


@dataclass(frozen=True)
class SlowSample:
    index: Any
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals over a loader's workers, for all its epochs or since an earlier Stats.

    docs/api.md defines each field.
    """

    __module__ = "shmloader"
    # An instance has its own of these. They are not fields, so `==` and `asdict` leave them out.
    _lost_seconds: ClassVar[float] = 0.0
    _taken: ClassVar[tuple[str, Any] | None] = None  # Of which loader, and its mark.

    transport: Literal["ring", "stock"]
    batches: int = 0
    bytes: int = 0
    zero_copy: int = 0
    copied: int = 0
    streamed: int = 0
    segment_bytes: int = 0
    high_water_bytes: int = 0
    wait_seconds: float = 0.0
    loading_seconds: float = 0.0
    sending_seconds: float = 0.0
    idle_seconds: float = 0.0
    verdict: str = ""
    restarts: int = 0
    bad_samples: tuple[BadSample, ...] = ()
    steps: int = 0
    step_seconds: float = 0.0
    batch_wait_seconds: float = 0.0
    sampler_seconds: float = 0.0
    startup_seconds: float = 0.0
    cpu_seconds: float = 0.0
    io_seconds: float = 0.0
    core_wait_seconds: float = 0.0
    collate_seconds: float = 0.0
    worker_bytes: int = 0
    slowest_samples: tuple[SlowSample, ...] = ()
    bottleneck: Bottleneck | None = None

    def scalars(self) -> dict[str, float]:
        """The numbers, for TensorBoard or Lightning's `log_dict`. The keys are always the same."""
        names = [field.name for field in fields(self) if field.type in (int, float)]
        waited = self.batch_wait_seconds + self.sampler_seconds + self.startup_seconds
        return {
            "wait_fraction": waited / (waited + self.step_seconds or 1),
            **{name: float(getattr(self, name)) for name in names},
            "lost_seconds": float(self._lost_seconds),
            "bad_samples": float(len(self.bad_samples)),
        }

    def __str__(self) -> str:
        rows = [f"{name:<10} {text}" for name, text in _rows(self).items()]
        return "\n".join([*rows, self.verdict])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = "".join(
            f"<tr>{cell('th', name)}{cell('td', html.escape(text))}</tr>"
            for name, text in _rows(self).items()
        )
        return f"<table>{rows}</table><p>{html.escape(self.verdict)}</p>"


def _rows(stats: Stats) -> dict[str, str]:
    rows = {"transport": str(stats.transport)}
    if stats.batches:
        rows |= {"batches": _batches(stats), "memory": _memory(stats)}
    elif stats.steps:
        rows["batches"] = f"{stats.steps}, loaded by the trainer itself"
    if stats.steps:
        rows["trainer"] = _shares(
            {
                "step": stats.step_seconds,
                "waiting": stats.batch_wait_seconds,
                "sampler": stats.sampler_seconds,
                "worker start-up": stats.startup_seconds,
            }
        )
        rows["workers" if stats.batches else "loading"] = _shares(
            {
                "samples on the CPU": stats.cpu_seconds,
                "I/O": stats.io_seconds,
                "waiting for a core": stats.core_wait_seconds,
                "collate": stats.collate_seconds,
                "sending": stats.sending_seconds,
                "lost to timeouts and restarts": stats._lost_seconds,
                "idle": stats.idle_seconds,
            }
        )
    if slowest := [it for it in stats.slowest_samples[:3] if it.seconds >= 0.001]:
        rows["slowest"] = ", ".join(
            f"{describe_sample(it.index)} ({format_time(it.seconds)})" for it in slowest
        )
    if stats.restarts:
        rows["restarts"] = str(stats.restarts)
    if stats.bad_samples:
        rows["replaced"] = _replaced(stats.bad_samples)
    return rows


def describe_sample(index: Any) -> str:
    if isinstance(index, FirstIndices):
        return f"the batch that starts with {', '.join(map(repr, index))}"
    return f"index {index!r}"


def _replaced(samples: tuple[BadSample, ...]) -> str:
    """An index has an entry for each epoch in which it was replaced."""
    bad = list(dict.fromkeys(repr(sample.index) for sample in samples))
    times = f", {len(samples)} times in all" * (len(samples) > len(bad))
    shown = ", ".join(bad[:10]) + ", ..." * (len(bad) > 10)
    return f"{len(bad)} bad sample{'s' * (len(bad) > 1)}{times}: {shown}"


def _batches(stats: Stats) -> str:
    routes = {"zero-copy": stats.zero_copy, "copied": stats.copied, "streamed": stats.streamed}
    text = ", ".join(f"{count} {name}" for name, count in routes.items() if count)
    if stats.copied == stats.batches and not stats.high_water_bytes:
        text = "all small enough to go straight through the ring"
    return f"{stats.batches} ({format_size(stats.bytes)}): {text}"


def _memory(stats: Stats) -> str:
    text = f"{format_size(stats.segment_bytes)} of segments"
    if stats.high_water_bytes:
        text += f", with up to {format_size(stats.high_water_bytes)} of batches"
    if stats.worker_bytes:
        text += f"; {format_size(stats.worker_bytes)} private to the workers"
    return text


def format_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1000:.2g} ms"


def _shares(parts: dict[str, float]) -> str:
    total = sum(parts.values())
    shown = [f"{part / total:.0%} {name}" for name, part in parts.items() if part > total / 200]
    return f"{format_time(total)}: {', '.join(shown)}"
