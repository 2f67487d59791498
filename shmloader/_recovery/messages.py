"""What the trainer and a worker that can be replaced tell each other, besides tasks and batches."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmloader._codec.sample_errors import SampleError


class Findings(NamedTuple):
    """The bad samples of one task."""

    # The key of each index, and its error. That is None if the trainer told the worker of it.
    bad: list[tuple[Any, SampleError | None]]
    is_unfilled: bool  # Whether no good sample was at hand, so that there is no batch.


class Report(NamedTuple):
    """Comes with each answer. It travels as a plain tuple, which keeps a plain batch plain."""

    generation: int  # How many predecessors the worker has had.
    states: tuple[bytes, ...]
    fingerprint: int  # Of this epoch's batches so far, if they are a stream.
    findings: bytes | None  # A pickle of Findings.


@dataclass(frozen=True)
class Spares:
    """A notice: the indices that may stand in for a batch in which every sample is bad."""

    indices: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class BadIndices:
    """A notice: the keys of more indices that are not to be loaded."""

    keys: list[Any] = field(default_factory=list)


@dataclass
class Resumption:
    """Where a worker that can be replaced is to begin. The defaults are for a first worker."""

    generation: int = 0  # How many predecessors it has had.
    states: tuple[bytes, ...] = ()  # Of the random generators, and of a stream's counters.
    # For a stream: the messages that were answered, each with its number of repeats, and the
    # fingerprint of those answers.
    replay: list[tuple[Any, int]] = field(default_factory=list)
    fingerprint: int | None = 0  # None if that epoch has been abandoned.
    bad: BadIndices = field(default_factory=BadIndices)
    spares: Spares = field(default_factory=Spares)
    # The tasks in which a call of `__getitems__` has killed a worker.
    suspects: set[int] = field(default_factory=set)
