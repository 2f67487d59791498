"""Saves and restores the states of the global generators, and of those that a dataset holds."""

import pickle
from time import perf_counter
from typing import Any

from shmloader._generators import GLOBAL, get_state, set_state
from shmloader._seeding.walk import generators_of

States = dict[str, bytes]  # By path.

# Looking for new generators may take one part in so many of a worker's time.
_WALK_SHARE = 50


class RandomStates:
    def __init__(self) -> None:
        self._holders: tuple[Any, Any] = None, None
        self._generators = GLOBAL
        self._next_walk = 0.0
        # The states of generators that the dataset has not made yet, as it makes them on first use.
        self._unplaced: States = {}
        self._last: dict[str, tuple[Any, bytes]] = {}  # Spares pickling an unchanged state.

    def watch(self, dataset: Any, collate: Any) -> None:
        self._holders = dataset, collate
        self._walk()
        self._next_walk = 0.0

    def _walk(self) -> None:
        began = perf_counter()
        self._generators = GLOBAL | generators_of(*self._holders)
        self._next_walk = began + (perf_counter() - began) * _WALK_SHARE

    def save(self) -> States:
        if perf_counter() >= self._next_walk:
            self._walk()
        last, now = self._last, {}
        for path, generator in self._generators.items():
            state, (old, data) = get_state(generator), last.get(path, (None, b""))
            now[path] = state, data if state == old else pickle.dumps(state)
        self._last = now
        return {path: data for path, (_, data) in now.items()} | self._unplaced

    def restore(self, states: States) -> None:
        self._unplaced = {path: it for path, it in states.items() if path not in self._generators}
        for path in states.keys() & self._generators.keys():
            set_state(self._generators[path], pickle.loads(states[path]))

    def can_restore_more(self) -> bool:
        """Whether the dataset has now made a generator whose state `restore` could not place."""
        if self._unplaced:
            self._walk()
        return not self._unplaced.keys().isdisjoint(self._generators)
