"""What the trainer tells a worker as it starts."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shmloader import _core
from shmloader._compat.mp import Inherited
from shmloader._options import Options
from shmloader._os import files


class Placeholder(enum.Enum):
    """Stands for a queue or the event among the worker loop's arguments."""

    TASKS = enum.auto()
    RESULTS = enum.auto()
    DONE = enum.auto()


@dataclass(frozen=True)
class BoardConfig:
    file: Inherited
    shape: tuple[int, int]  # Its numbers of workers and of slots.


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
    options: Options
    # Where a worker that can be replaced records the blocks that it holds.
    claims: Inherited | None
    board: BoardConfig | None

    def connect(self, owned_bytes: Callable[[list[Any]], int]) -> _core.WorkerEndpoint:
        own, trainers = ([end.fd for end in bell] for bell in (self.own_bell, self.trainer_bell))
        return _core.WorkerEndpoint(
            self.segment.fd, own, trainers, self.arena.fd, self.arena_shape, owned_bytes
        )
