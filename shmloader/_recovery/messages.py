"""What the trainer and a worker that can be replaced tell each other, besides tasks and batches."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shmloader._codec.sample_errors import SampleError
from shmloader._recovery.random_states import States
from shmloader._recovery.stream_state import SavedStream


class Finding(NamedTuple):
    """A bad sample."""

    index: Any  # As its key, like `stand_in`.
    error: SampleError | None  # None if the trainer told the worker that it kills.
    stand_in: Any


class Findings(NamedTuple):
    """The bad samples of one task."""

    bad: list[Finding]
    is_unfilled: bool  # Whether no good sample was at hand, so that there is no batch.


class Report(NamedTuple):
    """Comes with each answer. It travels as a plain tuple, which keeps a plain batch plain."""

    generation: int  # How many predecessors the worker has had.
    states: States  # Of the generators that have moved since the last report.
    fingerprint: int  # Of this epoch's batches so far, if they are a stream.
    findings: bytes | None  # A pickle of Findings.
    stream: SavedStream | None  # Only as an epoch of a persistent stream begins or ends.


@dataclass(frozen=True)
class Spares:
    """A notice that begins an epoch: the indices that stand in if a whole batch is bad."""

    indices: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class BadIndices:
    """A notice: the keys of indices that have killed a worker, and are avoided in this epoch."""

    keys: list[Any] = field(default_factory=list)


@dataclass
class Resumption:
    """Where a worker that can be replaced is to begin. The defaults are for a first worker."""

    generation: int = 0  # How many predecessors it has had.
    states: States = field(default_factory=dict)
    stream: SavedStream | None = None
    # For a stream: the messages that were answered, each with its number of repeats, and the
    # fingerprint of those answers.
    replay: list[tuple[Any, int]] = field(default_factory=list)
    fingerprint: int | None = 0  # None if that epoch has been abandoned.
    # For a map-style dataset: by id, the tasks to rehearse, each with the states at its start.
    rehearsals: dict[int, States] = field(default_factory=dict)
    states_after_replay: States = field(default_factory=dict)  # Or after the rehearsals.
    bad: BadIndices = field(default_factory=BadIndices)
    spares: Spares = field(default_factory=Spares)
    # Tasks whose `__getitems__` has killed a worker. This one tries their samples alone, and exits.
    suspects: set[int] = field(default_factory=set)
