"""One epoch's bad samples, and the budget for them."""

from collections.abc import Sequence
from typing import Any

from shmloader._codec.sample_errors import SampleError
from shmloader._pool.diagnostics import Death
from shmloader._recovery.log import RecoveryLog
from shmloader._recovery.messages import Findings
from shmloader._stats import BadSample
from shmloader._stats.counters import Counters


class BadSamples:
    """A sample counts when its batch is delivered, so the order of the workers does not matter."""

    def __init__(self, budget: int, counters: Sequence[Counters], log: RecoveryLog) -> None:
        self._budget, self._counters, self._log = budget, counters, log
        # Both are by the key of an index.
        self._counted: dict[Any, SampleError | Death] = {}
        self._fatal: dict[Any, Death] = {}

    def begin_epoch(self) -> None:
        """An index may now stand for another sample, and a sample may have been mended."""
        self._counted, self._fatal = {}, {}

    @property
    def fatal(self) -> list[Any]:
        return list(self._fatal)

    @property
    def beyond_the_budget(self) -> str:
        return f"a bad sample beyond the {self._budget} that max_bad_samples allows in an epoch"

    def condemn(self, key: Any, death: Death, is_free: bool) -> bool:
        """Take the sample that has killed a worker for a bad one, if the budget has room."""
        if not is_free and len({key, *self._counted, *self._fatal}) > self._budget:
            return False
        self._fatal[key] = death
        return True

    def count(self, findings: Findings) -> None:
        """Call this as a batch is delivered. Raises the error of a sample that is not allowed."""
        for key, error, stand_in in findings.bad:
            cause = error or self._fatal[key]
            if key not in self._counted and len(self._counted) >= self._budget:
                cause.reraise(self.beyond_the_budget)
            if findings.is_unfilled:
                cause.reraise("a bad sample for which max_bad_samples has no good one at hand")
            if key not in self._counted:
                self._counted[key] = cause
                for counters in self._counters:
                    counters.replaced.append(BadSample(key, cause.cause))
                self._log.bad_sample(key, stand_in, len(self._counted), self._budget, cause.cause)
