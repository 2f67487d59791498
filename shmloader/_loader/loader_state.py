"""What a loader remembers from one iterator to the next, besides its statistics."""

from dataclasses import dataclass, field
from typing import Any

from shmloader._errors import warn
from shmloader._seeding.progress import Progress

_ATTRIBUTE = "_shmloader_state"


@dataclass
class LoaderState:
    warned_of: set[str] = field(default_factory=set)
    learnt: tuple[int, float, float] | None = None  # By the board of its last iterator.
    progress: Progress = field(default_factory=Progress)  # Only a seeded loader has any.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A stored loader must name no private class.

    @staticmethod
    def of(loader: Any) -> "LoaderState":
        state = vars(loader)[_ATTRIBUTE] = vars(loader).get(_ATTRIBUTE) or LoaderState()
        return state

    @staticmethod
    def renew(loader: Any) -> "LoaderState":
        """For a copy of a loader, which must not share the original's."""
        vars(loader).pop(_ATTRIBUTE, None)
        return LoaderState.of(loader)

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self.warned_of:
            self.warned_of.add(subject)
            warn(message)
