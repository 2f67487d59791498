"""How far one worker has come, as its successor needs to know. The task table has the rest.

A dataset may make or seed a generator on first use, which would undo a restored state. So a
successor *rehearses*: it loads each task again in which a generator first moved, and drops the
batch. It does the same with the last task that moved any, as the part of the dataset that is being
read may seed a generator that an earlier part has used. It gets the latest states only after that.
"""

import itertools
from typing import Any, NamedTuple

from shmloader._compat.messages import MessageShape
from shmloader._pool.task import Task
from shmloader._recovery.messages import Report, Resumption
from shmloader._recovery.random_states import States
from shmloader._recovery.stream_state import SavedStream
from shmloader._worker.sharing import SET_UP_TASK

_rehearsal_ids = itertools.count(SET_UP_TASK - 1, -1)  # No other task has one of these.
# Unrelated deaths seldom come so many in a row. Each costs a restart that no budget pays for.
_MOST_DEATHS_IN_REHEARSAL = 5


def is_rehearsal(task_id: int | None) -> bool:
    return task_id is not None and task_id < SET_UP_TASK


class Rehearsal(NamedTuple):
    indices: Any
    states: States  # Before the task, as its draws may decide which generator it uses.
    has_first_use: bool


class Journal:
    def __init__(self, is_stream: bool) -> None:
        self._is_stream = is_stream
        self.generation = 0  # How many predecessors the present worker has had.
        self.stream_has_ended = False
        self._states: States = {}  # As of the last answer.
        # A stream is replayed from the start of its epoch.
        self._states_at_start: States = {}
        self._stream_at_start: SavedStream | None = None
        self._stream_at_end: SavedStream | None = None
        self._answered: list[tuple[Any, int]] = []  # Messages, each with its number of repeats.
        self._fingerprint = 0
        self.rehearsals: dict[int, Rehearsal] = {}  # By task id, oldest first.
        self._rehearsed_paths: set[str] = set()
        self._deaths_in_rehearsal = 0  # Since the last report.

    def note_answer(self, task: Task) -> None:
        if not self._is_stream:
            return
        if task.id is None:
            self._states_at_start, self._answered = self._states, [(task.message, 1)]
            self.stream_has_ended = False
        elif self._answered and MessageShape.task_id(self._answered[-1][0]) is not None:
            # The tasks of a stream differ only in their ids.
            self._answered[-1] = task.message, self._answered[-1][1] + 1
        else:
            self._answered.append((task.message, 1))

    def note_draws(self, task: Task, moved: States) -> None:
        """Call this before `note_report`."""
        if self._is_stream or task.id is None or not moved:
            return
        if self.rehearsals and not next(reversed(self.rehearsals.values())).has_first_use:
            self.rehearsals.popitem()
        before = {path: self._states[path] for path in moved if path in self._states}
        has_first_use = not self._rehearsed_paths.issuperset(moved)
        self.rehearsals[next(_rehearsal_ids)] = Rehearsal(task.message[1], before, has_first_use)
        self._rehearsed_paths.update(moved)

    def note_death_in_rehearsal(self) -> None:
        self._deaths_in_rehearsal += 1
        if self._deaths_in_rehearsal >= _MOST_DEATHS_IN_REHEARSAL:
            self.rehearsals, self._rehearsed_paths = {}, set()

    def note_report(self, report: Report, is_start: bool) -> None:
        self._states, self._fingerprint = self._states | report.states, report.fingerprint
        self._deaths_in_rehearsal = 0
        if is_start:
            self._stream_at_start, self._stream_at_end = report.stream, None
        else:
            self._stream_at_end = report.stream

    def resumption(self, owed: list[Task]) -> Resumption:
        """For a successor, which will get the rehearsals, and then the tasks that are `owed`."""
        self.generation += 1
        if self.rehearsals:
            starts = {task_id: it.states for task_id, it in self.rehearsals.items()}
            return Resumption(self.generation, rehearsals=starts, states_after_replay=self._states)
        if not self._is_stream or self.stream_has_ended:
            return Resumption(self.generation, self._states, self._stream_at_end)
        is_abandoned = any(task.id is None for task in owed)
        return Resumption(
            self.generation,
            self._states_at_start,
            self._stream_at_start,
            self._answered.copy(),
            None if is_abandoned else self._fingerprint,
            states_after_replay=self._states if is_abandoned else {},
        )
