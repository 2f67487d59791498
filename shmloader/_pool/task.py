"""One thing that a worker has been asked."""

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Task:
    id: int | None  # None for the start of an epoch, which gets an answer too.
    given_to: int  # The worker that torch chose. Any worker may answer.
    message: Any  # As torch put it on the queue.
    keys: tuple[Any, ...] = ()  # With a seed, those of its samples.
    samples: int = 0  # With a seed, how many it has.
    is_on_board: bool = False
    batch: Any = None  # From its arrival until its delivery.
    # Only recovery keeps the rest up to date.
    is_owed: bool = False  # Whether it has been sent, and an answer is still to come.
    findings: bytes | None = None

    def to_send(self) -> Any:
        return self.message + self.keys if self.keys else self.message
