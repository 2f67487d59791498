"""What the trainer tells a worker as it starts."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shmloader import _core
from shmloader._compat.mp import Inherited
from shmloader._os import files

if TYPE_CHECKING:
    from shmloader._compat.spawning import Launch
    from shmloader._os import inheritance

# What every worker that does not fork has to import, whatever its dataset is.
WORKER_MODULES = [
    *("torch", "numpy.random", "shmloader._worker.main", "shmloader._start.methods"),
    "shmloader._dataset.segment",
]


class Placeholder(enum.Enum):
    """Stands for a queue or the event among the worker loop's arguments."""

    TASKS = enum.auto()
    RESULTS = enum.auto()
    DONE = enum.auto()


@dataclass(frozen=True)
class Tolerance:
    """The options of these names."""

    max_restarts: int = 0
    max_bad_samples: int = 0
    sample_timeout: float | None = None

    @property
    def replaces_workers(self) -> bool:
        return bool(self.max_restarts or self.max_bad_samples)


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


@dataclass(frozen=True)
class WorkerConfig:
    segment: Inherited
    own_bell: list[Inherited]
    trainer_bell: list[Inherited]
    arena: Inherited
    arena_shape: tuple[int, bool, int]
    reports: Inherited  # A pipe for the worker's stacks, and for the traceback of a crash.
    index: int
    workers: int
    ranks: int
    prefetch: int
    trainer_pid: int
    start: str  # The start method. A worker from the template is as if spawned.
    hooks: bool  # Whether to hook the allocators.
    # The files in which it may need an offset of its own. None leaves the worker to find them.
    files: list[files.ReadOnlyFile] | None
    tolerance: Tolerance
    # Only for a worker that can be replaced. `claims` is where it records the blocks that it holds.
    resumption: Resumption | None
    claims: Inherited | None

    def connect(self, owned_bytes: Callable[[list[Any]], int]) -> _core.WorkerEndpoint:
        own, trainers = ([end.fd for end in bell] for bell in (self.own_bell, self.trainer_bell))
        return _core.WorkerEndpoint(
            self.segment.fd, own, trainers, self.arena.fd, self.arena_shape, owned_bytes
        )


@dataclass(frozen=True)
class ForkRequest:
    """Asks the template for a worker. True holds the template for one, and False frees it."""

    launch: Launch
    files: list[inheritance.OpenFile]  # The launch's descriptors.
    exit_pipe: inheritance.OpenFile
    before_torch: list[str]  # The packages that the trainer imported before it imported torch.
