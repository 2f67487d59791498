"""Running totals for a loader or a context. The native links do the counting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from shmloader import _core

_ATTRIBUTE = "_shmloader_tally"

# Each is told of a loader when it first starts ring workers.
observers: list[Callable[[Any, Tally], None]] = []


def _counts(link: _core.TrainerLink) -> dict[str, float]:
    zero_copy, copied, streamed = link.batches()
    seconds = [nanoseconds / 1e9 for nanoseconds in link.status().nanoseconds]
    return {
        "zero_copy": zero_copy,
        "copied": copied,
        "streamed": streamed,
        "bytes": link.bytes(),
        "loading_seconds": seconds[_core.Phase.LOADING],
        "sending_seconds": seconds[_core.Phase.SENDING],
        "idle_seconds": seconds[_core.Phase.IDLE],
    }


class Tally:
    """Takes no lock, as a channel may close inside the garbage collector."""

    def __init__(self) -> None:
        self._open: dict[_core.TrainerLink, None] = {}
        self._closed: Counter[str] = Counter()
        self._segment_bytes = 0
        self._peak_bytes = 0
        self.waited = 0.0  # For results, start-up included.
        self.waited_for_start = 0.0
        self.away = 0.0  # Between one wait and the next, within an epoch.
        self.warned_of_shortage = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, ()

    @staticmethod
    def find(loader: Any) -> Tally | None:
        tally: Tally | None = getattr(loader, "__dict__", {}).get(_ATTRIBUTE)
        return tally

    @staticmethod
    def of(loader: Any) -> Tally:
        tally = Tally.find(loader)
        if tally is None:
            tally = vars(loader)[_ATTRIBUTE] = Tally()
            for observer in observers:
                observer(loader, tally)
        return tally

    def open(self, link: _core.TrainerLink) -> None:
        self._open[link] = None

    def note_sizes(self) -> None:
        self._segment_bytes, self._peak_bytes = self.sizes()

    def close(self, link: _core.TrainerLink) -> None:
        if link in self._open:
            self._open.pop(link, None)
            self._closed.update(_counts(link))

    def counts(self) -> Counter[str]:
        total = self._closed.copy()
        for link in self._open.copy():
            total.update(_counts(link))
        return total

    def sizes(self) -> tuple[int, int]:
        """The most shared memory that the workers have held together: committed, and in use."""
        links = [(arena, link.status()) for link in self._open.copy() if (arena := link.arena())]
        # An iterator's workers share one arena.
        arenas = dict(links).values()
        committed = sum(status.control_bytes for _, status in links)
        committed += sum(status.arena_peak_bytes for status in arenas)
        return (
            max(self._segment_bytes, committed),
            max(self._peak_bytes, sum(status.arena_peak_used for status in arenas)),
        )
