"""What the trainer and the template have in common."""

from dataclasses import dataclass

from shmloader._compat.spawning import Launch
from shmloader._os import inheritance


@dataclass(frozen=True)
class ForkRequest:
    """Asks the template for a worker. True holds the template for one, and False frees it."""

    launch: Launch
    files: list[inheritance.OpenFile]  # The launch's descriptors.
    exit_pipe: inheritance.OpenFile
    before_torch: list[str]  # The packages that the trainer imported before it imported torch.
