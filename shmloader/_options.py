"""The settings that make_loader, RingContext, install and `shmloader run` share."""

import multiprocessing
import numbers
from dataclasses import dataclass
from typing import Any

from shmloader._sizes import parse_size


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole_seed(seed: Any) -> int:
    if not (_is_number(seed) and seed % 1 == 0):
        raise ValueError(f"seed must be a whole number, such as 0, but got {seed!r}")
    return int(seed)


@dataclass(frozen=True)
class Options:
    """Each field is the argument of RingContext that has its name. A bad value is a ValueError."""

    start_method: str | None = None
    ring_bytes: Any = None  # Given as people type a size, and kept as an int or None.
    stall_warning: float | None = 120.0
    max_restarts: int = 0
    max_bad_samples: int = 0
    sample_timeout: float | None = None
    device: str | None = None  # RingContext checks it, as that takes torch.
    seed: int | None = None

    @property
    def replaces_workers(self) -> bool:
        return bool(self.max_restarts or self.max_bad_samples)

    @property
    def watches_samples(self) -> bool:
        """Whether an option needs to know which sample each worker is at."""
        return self.replaces_workers or self.sample_timeout is not None or self.seed is not None

    def __post_init__(self) -> None:
        method, methods = self.start_method, multiprocessing.get_all_start_methods()
        try:
            if method is not None:
                multiprocessing.get_context(method)  # A library may have added its own.
        except (ValueError, TypeError):
            message = f"the start method must be one of {methods}, but got {method!r}"
            raise ValueError(message) from None
        for name, nothing in (("stall_warning", "no warning"), ("sample_timeout", "no limit")):
            seconds = getattr(self, name)
            if seconds is not None and not (_is_number(seconds) and seconds > 0):
                raise ValueError(
                    f"{name} must be a positive number of seconds, or None for {nothing}, "
                    f"but got {seconds!r}"
                )
        for name in ("max_restarts", "max_bad_samples"):
            count = getattr(self, name)
            if not (_is_number(count) and count >= 0 and count % 1 == 0):
                raise ValueError(f"{name} must be a whole number of 0 or more, but got {count!r}")
            object.__setattr__(self, name, int(count))
        if self.seed is not None:
            object.__setattr__(self, "seed", whole_seed(self.seed))
        if self.ring_bytes is not None:
            object.__setattr__(self, "ring_bytes", parse_size(self.ring_bytes, "ring_bytes"))
