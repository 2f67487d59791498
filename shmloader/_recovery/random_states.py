"""Follows the states of the global generators, and of those that a dataset holds."""

import pickle
from typing import Any

from shmloader._generators import GLOBAL, get_state, set_state
from shmloader._seeding.apart import SavedStates, save_states
from shmloader._seeding.held import HeldGenerators

States = dict[str, bytes]  # By path.


class RandomStates:
    """In a worker that can be replaced. Call `resume` before the first task."""

    def __init__(self) -> None:
        self._held = HeldGenerators(None, None)
        self._states: dict[str, Any] = {}  # By path, as this task began.

    def watch(self, dataset: Any, collate: Any) -> None:
        self._held = HeldGenerators(dataset, collate)

    def note_first_task(self) -> None:
        """Call this after an epoch's first task, in which a dataset makes most of what it needs."""
        self._held.walk_next_time()

    def _generators(self) -> dict[str, Any]:
        return GLOBAL | self._held.now()

    def resume(self, states: States) -> None:
        """`states` come from the predecessors' `changes`. Other generators stay as they are."""
        self._held.walk_next_time()
        self._states = {path: get_state(it) for path, it in self._generators().items()}
        self._states |= {path: pickle.loads(data) for path, data in states.items()}
        self.rewind()

    def changes(self) -> States:
        """Call this at the end of each task."""
        now = ((path, get_state(it)) for path, it in self._generators().items())
        changed = {path: state for path, state in now if state != self._states.get(path)}
        self._states |= changed
        return {path: pickle.dumps(state) for path, state in changed.items()}

    def rewind(self) -> None:
        """To the start of this task."""
        for path, generator in self._generators().items():
            if path in self._states:
                set_state(generator, self._states[path])

    def snapshot(self) -> SavedStates:
        return save_states(self._generators())
