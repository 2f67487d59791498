"""Starts a worker over if it lacks a class or a function of the script's that its dataset needs.

Such a name first goes by name, as on stock. A worker that lacks it says so and exits, before it has
touched its segment. It is then started again, and from now on that definition goes by value.
"""

import time

from shmloader._dataset.segment import WorkerArgs
from shmloader._start.process import RingProcess


class ScriptCheck:
    def __init__(self) -> None:
        self._waiting: dict[RingProcess, WorkerArgs] = {}

    def add(self, process: RingProcess, arguments: WorkerArgs) -> None:
        """Call this before the process starts."""
        process.allow_starting_over()
        self._waiting[process] = arguments

    def wait(self, seconds: float) -> None:
        """So that a worker which starts over still gets the dataset as it is during `iter()`."""
        deadline = time.monotonic() + seconds
        while self.poll() and time.monotonic() < deadline:
            time.sleep(0.002)

    def poll(self) -> bool:
        """Act on the answers that have come. Returns whether some are still to come."""
        for process, arguments in self._waiting.copy().items():
            question, is_alive = arguments.question, process.is_alive()
            answer = process.handle.read_answer()
            if question and answer is not None:
                question.remember(answer)
                if not question.is_met_by(answer):
                    if not is_alive:
                        process.start_over()
                    continue
            if not question or answer is not None or not is_alive:
                process.confirm_start()
                del self._waiting[process]
        return bool(self._waiting)
