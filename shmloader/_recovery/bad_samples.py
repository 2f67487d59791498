"""A loader's bad samples, and the budget for them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shmloader._codec.sample_errors import SampleError
from shmloader._pool.diagnostics import Death
from shmloader._recovery.messages import Findings
from shmloader._stats import BadSample
from shmloader._stats.counters import Counters

log = logging.getLogger("shmloader")


@dataclass
class KnownBad:
    """A loader's bad samples, from epoch to epoch. Both are by the key of an index."""

    counted: dict[Any, SampleError | Death] = field(default_factory=dict)
    fatal: dict[Any, Death] = field(default_factory=dict)


class BadSamples:
    """A sample counts when its batch is delivered, so the order of the workers does not matter."""

    def __init__(self, budget: int, known: KnownBad, counters: Sequence[Counters]) -> None:
        self._budget, self._counters = budget, counters
        self._counted, self._fatal = known.counted, known.fatal

    @property
    def known(self) -> list[Any]:
        return [*self._counted, *self._fatal]

    def is_known(self, key: Any) -> bool:
        return key in self._counted or key in self._fatal

    @property
    def beyond_the_budget(self) -> str:
        return f"a bad sample beyond the {self._budget} that max_bad_samples allows"

    def condemn(self, key: Any, death: Death) -> bool:
        """Take the sample that has killed a worker for a bad one, if the budget has room."""
        if len({key, *self._counted, *self._fatal}) > self._budget:
            return False
        self._fatal[key] = death
        return True

    def count(self, findings: Findings) -> None:
        """Call this as a batch is delivered. Raises the error of a sample that is not allowed."""
        for key, error in findings.bad:
            if key not in self._counted:
                cause = error or self._fatal[key]
                if len(self._counted) >= self._budget:
                    cause.reraise(self.beyond_the_budget)
                self._add(key, cause)
        if findings.is_unfilled:
            note = "a bad sample for which max_bad_samples has no good one at hand"
            self._counted[findings.bad[0][0]].reraise(note)

    def _add(self, key: Any, cause: SampleError | Death) -> None:
        self._counted[key] = cause
        for counters in self._counters:
            counters.replaced.append(BadSample(key, cause.cause))
        log.warning(
            "shmloader: sample index %.200r is bad and will be replaced "
            "(%d of max_bad_samples=%d): %s",
            *(key, len(self._counted), self._budget, cause.cause),
        )
