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
        self._first_states: dict[str, Any] = {}  # As this worker began.
        self._used: set[str] = set()  # The paths of those that this worker has made or moved.
        # The paths that got a predecessor's state before any use, each with what was there then.
        self._unused: dict[str, Any] = {}

    def watch(self, dataset: Any, collate: Any) -> None:
        self._held = HeldGenerators(dataset, collate)

    def note_first_task(self) -> None:
        """Call this after an epoch's first task, in which a dataset makes most of what it needs."""
        self._held.walk_next_time()

    def _generators(self) -> dict[str, Any]:
        return GLOBAL | self._held.now()

    def resume(self, states: States) -> None:
        """`states` are all that the predecessors' `changes` had given at some point."""
        self._held.walk_next_time()
        generators = self._generators()
        now = {path: get_state(it) for path, it in generators.items()}
        self._first_states = self._first_states or now
        self._states = now | self._first_states
        self._unused = {path: generators.get(path) for path in states.keys() - self._used}
        self.set(states)

    def set(self, states: States) -> None:
        self._states |= {path: pickle.loads(data) for path, data in states.items()}
        self.rewind()

    def changes(self) -> States:
        """Call this at the end of each task."""
        now = ((path, get_state(it)) for path, it in self._generators().items())
        changed = {path: state for path, state in now if state != self._states.get(path)}
        self._states |= changed
        self._used.update(changed)
        return {path: pickle.dumps(state) for path, state in changed.items()}

    def rewind(self) -> None:
        """To the start of this task."""
        for path, generator in self._generators().items():
            if path in self._states:
                set_state(generator, self._states[path])

    def snapshot(self) -> SavedStates:
        return save_states(self._generators())

    def may_have_been_seeded_again(self) -> bool:
        """Whether this task was the first to use a restored generator, and must be loaded again.

        That happens only if a rehearsal has not gone as its task did, such as by an error.
        """
        if not self._unused:
            return False
        if None in self._unused.values():
            self._held.walk_next_time()
        now = self._generators()
        remade = [path for path, it in self._unused.items() if now.get(path) is not it]
        kept = (path for path, it in self._unused.items() if it is now.get(path) is not None)
        moved = [path for path in kept if get_state(now[path]) != self._states[path]]
        for path in remade + moved:
            del self._unused[path]
        # A generator that no predecessor had cannot be rewound.
        return bool(remade or (moved and now.keys() <= self._states.keys()))
