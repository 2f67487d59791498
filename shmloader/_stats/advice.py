"""Chooses among the changes that would cure a bottleneck, and puts the choice into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shmloader._stats import Bottleneck, format_time

WORTH_A_CHANGE = 1.1
# A setting is advised in place of an edit to the program if it saves this share of as much time.
_NEARLY = 0.5


@dataclass(frozen=True)
class Advice:
    bottleneck: Bottleneck | None
    text: str
    gain: float = 1.0
    settings: dict[str, Any] = field(default_factory=dict)  # For make_loader, if they are the cure.


@dataclass(frozen=True)
class Change:
    text: str
    gain: float
    settings: dict[str, Any] = field(default_factory=dict)
    is_bound: bool = False  # Whether `gain` is only the most that it could be.

    @property
    def saved_share(self) -> float:
        return 1 - 1 / self.gain


@dataclass(frozen=True)
class Finding:
    """`changes` are in the order of what they cost the user, cheapest first."""

    bottleneck: Bottleneck
    text: str
    changes: Sequence[Change]

    def advice(self, seconds: float) -> Advice | None:
        """None if no change is worth making. `seconds` is how long the loop has run."""
        if not (change := self._choose()):
            return None
        saved = f"{format_time(seconds * change.saved_share)} of these {format_time(seconds)}"
        speed = f"{change.gain:.{1 if change.gain >= 1.25 else 2}f}x the speed"
        if change.is_bound:
            outlook = f". The gain cannot be predicted, but is at most {saved}"
        else:
            outlook = f", and expect about {speed}, which saves {saved}"
        text = f"{self.text}. {change.text}{outlook}."
        return Advice(self.bottleneck, text, change.gain, change.settings)

    def _choose(self) -> Change | None:
        worthwhile = [change for change in self.changes if change.gain >= WORTH_A_CHANGE]
        most = max((change.saved_share for change in worthwhile), default=0)
        settings = [it for it in worthwhile if it.settings and it.saved_share >= _NEARLY * most]
        choices = settings or worthwhile
        best = max((change.gain for change in choices), default=0)
        return next((change for change in choices if change.gain * WORTH_A_CHANGE >= best), None)
