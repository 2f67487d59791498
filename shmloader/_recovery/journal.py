"""How far one worker has come, as its successor needs to know. The task table has the rest."""

from typing import Any

from shmloader._compat.messages import MessageShape
from shmloader._pool.task import Task
from shmloader._recovery.messages import Report, Resumption
from shmloader._recovery.random_states import States
from shmloader._recovery.stream_state import SavedStream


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

    def note_report(self, report: Report, is_start: bool) -> None:
        self._states, self._fingerprint = self._states | report.states, report.fingerprint
        if is_start:
            self._stream_at_start, self._stream_at_end = report.stream, None
        else:
            self._stream_at_end = report.stream

    def resumption(self, owed: list[Task]) -> Resumption:
        """For a successor, which will get the tasks that are `owed`."""
        self.generation += 1
        if not self._is_stream or self.stream_has_ended:
            return Resumption(self.generation, self._states, self._stream_at_end)
        is_abandoned = any(task.id is None for task in owed)
        return Resumption(
            self.generation,
            self._states_at_start,
            self._stream_at_start,
            self._answered.copy(),
            None if is_abandoned else self._fingerprint,
            self._states if is_abandoned else {},
        )
