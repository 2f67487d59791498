"""Whether the workers' own threads compete for cores, as those of BLAS and OpenCV do."""

from collections import defaultdict
from time import perf_counter, thread_time

from shmloader._os import cores

# A look costs more for each thread. The next one waits so many times as long as it took.
_PAUSE = 2000


class ThreadWatch:
    """Looks at one worker now and then, and takes the others to be alike."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self._pid, self._looked_at, self._next_look = 0, 0.0, 0.0
        self._seen: dict[int, tuple[float, float]] = {}

    def look(self, pid: int | None) -> None:
        now, cpu = perf_counter(), thread_time()
        if pid is None or now < self._next_look:
            return
        threads, seen = cores.thread_times(pid), self._seen
        if pid == self._pid:
            self.totals["threads_watched"] += now - self._looked_at if threads else 0
            for thread, (ran, queued) in threads.items():
                ran_before, queued_before = seen.get(thread, (0, 0))
                self.totals["threads_ran"] += ran - ran_before
                self.totals["threads_queued"] += queued - queued_before
            self._next_look = now + _PAUSE * (thread_time() - cpu)
        self._pid, self._looked_at, self._seen = pid, now, threads
