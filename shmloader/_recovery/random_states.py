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
        # The paths that got a predecessor's state and have not been used since, each with the
        # generator that was there then.
        self._resumed: dict[str, Any] = {}
        self._is_first_task = True

    def watch(self, dataset: Any, collate: Any) -> None:
        self._held = HeldGenerators(dataset, collate)

    def note_first_task(self) -> None:
        """Call this after an epoch's first task, in which a dataset makes most of what it needs."""
        self._held.walk_next_time()

    def _generators(self) -> dict[str, Any]:
        return GLOBAL | self._held.now()

    def resume(self, states: States) -> None:
        """`states` are all that the predecessors' `changes` have given."""
        generators = self._generators()
        self._states = {path: get_state(it) for path, it in generators.items()}
        self._states |= {path: pickle.loads(data) for path, data in states.items()}
        self._resumed = {path: generators.get(path) for path in states}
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
        now = self._generators()
        remade = [path for path, it in self._resumed.items() if now.get(path) is not it]
        kept = (path for path, it in self._resumed.items() if it is now.get(path) is not None)
        moved = [path for path in kept if get_state(now[path]) != self._states[path]]
        # Seeding and drawing may also have led to the very state that we had set.
        is_used = moved or self._is_first_task
        self._is_first_task = False
        for path in remade + moved:
            del self._resumed[path]
        # A generator that no predecessor had cannot be rewound.
        return bool(remade or (is_used and now.keys() <= self._states.keys()))
