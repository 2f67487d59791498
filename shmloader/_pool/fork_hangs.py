"""Recognises a forked worker that waits for a thread which only the trainer has."""

from collections.abc import Sequence

from shmloader._os import processes
from shmloader._start.process import RingProcess

_FIRST_LOOK_SECONDS, _PATIENCE_SECONDS = 1.0, 6.0
# A thread that wakes on a timer, only to sleep again, takes less than this meanwhile.
_IDLE_CPU_SECONDS = 0.05


class ForkHangs:
    def __init__(self) -> None:
        # By pid: how long we had waited when it was first seen asleep, and its CPU time then.
        self._asleep: dict[int, tuple[float, float]] = {}

    def find(self, busy: Sequence[RingProcess], waited: float) -> str:
        """Call this again and again during a wait. Returns what to tell the user, or ""."""
        before, self._asleep = self._asleep, {}
        for process in busy if waited >= _FIRST_LOOK_SECONDS else ():
            if (
                not process.is_forked
                or process.pid is None
                or any(process.handle.endpoint.batches())
            ):
                continue
            cpu = processes.cpu_seconds(process.pid)
            since, cpu_then = before.get(process.pid, (waited, cpu))
            if cpu - cpu_then > _IDLE_CPU_SECONDS or not processes.sleeps_on_its_own_locks(
                process.pid
            ):
                continue
            self._asleep[process.pid] = since, cpu_then
            if waited - since >= _PATIENCE_SECONDS:
                return (
                    f"worker {process.handle.index} has not answered since it was forked. It "
                    "sleeps on a lock and uses no CPU. A fork copies locks but not threads, so a "
                    "library that has started threads in the trainer, such as polars, hangs in a "
                    'worker. Use multiprocessing_context="spawn". The loader is still waiting.'
                )
        return ""
