"""Follows the states of the global generators, and of those that a dataset holds."""

import pickle
from typing import Any

from shmloader._generators import GLOBAL, get_state, set_state
from shmloader._seeding.apart import SavedStates, save_states
from shmloader._seeding.walk import HeldGenerators

States = dict[str, bytes]  # By path.


class RandomStates:
    """In a worker that can be replaced. Call `resume` before the first task."""

    def __init__(self) -> None:
        self._held = HeldGenerators(None, None)
        self._states: dict[str, Any] = {}  # By path, as this task began.
        # The paths that got a predecessor's state, each with the generator that was there then.
        self._resumed: dict[str, Any] = {}
        self._is_first_task = False

    def watch(self, dataset: Any, collate: Any) -> None:
        self._held = HeldGenerators(dataset, collate)

    def _generators(self) -> dict[str, Any]:
        return GLOBAL | self._held.now()

    def resume(self, states: States) -> None:
        """`states` are all that the predecessors' `changes` have given."""
        generators = self._generators()
        self._states = {path: get_state(it) for path, it in generators.items()}
        self._states |= {path: pickle.loads(data) for path, data in states.items()}
        self._resumed = {path: generators.get(path) for path in states}
        self._is_first_task = bool(states)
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

    def may_have_been_seeded_again(self) -> bool:
        """Whether this task must be rewound and loaded once more.

        A dataset may make or seed a generator on first use. A successor then does that again, over
        the state that it was given.
        """
        if not self._resumed:
            return False
        generators, is_first, self._is_first_task = self._generators(), self._is_first_task, False
        remade = [path for path, it in self._resumed.items() if generators.get(path) is not it]
        for path in remade:
            del self._resumed[path]
        # A generator that no predecessor had cannot be rewound.
        return bool(remade) or (is_first and generators.keys() <= self._states.keys())
