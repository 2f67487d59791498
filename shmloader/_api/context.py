"""RingContext, through which a DataLoader is given the ring."""

import multiprocessing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any

import torch

from shmloader._api import fallback
from shmloader._api.stored import migrate_loaders
from shmloader._compat import mp
from shmloader._compat.driven import under_construction
from shmloader._device.runtime import parse_device
from shmloader._loader.loader_state import LoaderState
from shmloader._loader.off_ring import OffRingDriver
from shmloader._options import Options
from shmloader._seeding.progress import Progress
from shmloader._switches import check_switches

if fallback.IS_IMPORTED:
    from shmloader._loader.driver import Choices
    from shmloader._loader.queues import RingEvent, RingQueue
    from shmloader._loader.workers import choose_worker_count, worker_process
    from shmloader._stats.counters import Counters


def _new_counters() -> Any:
    return Counters() if fallback.IS_IMPORTED else None


class RingContext(BaseContext):
    """A `multiprocessing_context` that gives any DataLoader-like class the ring transport.

    It holds settings and counters only, so it can be pickled, copied, and shared by loaders.

    Args:
        start_method: "fork", "spawn" or "forkserver". None follows multiprocessing's default.
        ring_bytes: The shared memory of each worker, as bytes or as a size such as "512MiB". All
            of it is allocated before the worker starts. None sizes it from the batches.
        stall_warning: Warn, with the workers' stacks, after so many seconds without a batch.
            None never warns.
        max_restarts: How many workers that die may be replaced in each epoch.
        max_bad_samples: How many samples that raise, crash or time out may be replaced by others.
        sample_timeout: Kill a worker that spends more seconds than this on one sample.
        device: Deliver each batch on this device. "cuda" is the current one at the first batch.
        seed: Give each sample random draws that do not depend on which worker loads it.
    """

    __module__ = "shmloader"
    _chooses_workers = False  # Whether its loader was given num_workers="auto".
    _chooses_prefetch = False  # Whether its loader has a seed, and was given no prefetch_factor.
    _is_stock = False  # Whether its loader was given transport="stock", and a device or a seed.
    _progress: Progress | None = None  # That of the SeededLoader for which it was made.

    def __init__(
        self,
        start_method: str | None = None,
        *,
        ring_bytes: int | str | None = None,
        stall_warning: float | None = Options.stall_warning,
        max_restarts: int = 0,
        max_bad_samples: int = 0,
        sample_timeout: float | None = None,
        device: torch.device | str | int | None = None,
        seed: int | None = None,
    ) -> None:
        check_switches()
        self._options = Options(
            start_method,
            ring_bytes,
            stall_warning,
            max_restarts,
            max_bad_samples,
            sample_timeout,
            None if device is None else parse_device(device),
            seed,
        )
        self._counters = _new_counters()

    def __repr__(self) -> str:
        (_, method), *others = vars(self._options).items()
        others[2:] = [
            (name, value) for name, value in others[2:] if value != getattr(Options, name)
        ]
        return f"RingContext({method!r}, {', '.join(f'{name}={v!r}' for name, v in others)})"

    # Checkpoints hold this state, and every later release must load it. An option is stored under
    # its name with an underscore in front, and one that is missing gets its default.

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {f"_{name}": value for name, value in vars(self._options).items()}
        del state["_options"], state["_counters"]
        state.pop("_progress", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        mine = vars(self)
        mine.update(state)
        stored = {name: mine.pop(f"_{name}") for name in vars(Options()) if f"_{name}" in mine}
        self._options, self._counters = Options(**stored), _new_counters()
        if mine.pop("_needs_hooks", False):
            migrate_loaders()

    def get_start_method(self, allow_none: bool = False) -> str:
        # Without allow_none, multiprocessing would fix the default, and a later
        # set_start_method() would fail.
        return (
            self._options.start_method
            or multiprocessing.get_start_method(allow_none=True)
            or multiprocessing.get_all_start_methods()[0]
        )

    def get_context(self, method: str | None = None) -> Any:
        """The ordinary context, on which locks, values and pools are made."""
        return multiprocessing.get_context(method or self.get_start_method())

    def _is_off(self) -> bool:
        return self._is_stock or fallback.must_use_stock(self._options)

    def Queue(self, maxsize: int = 0) -> Any:
        return self.get_context().Queue(maxsize) if self._is_off() else RingQueue()

    def Event(self) -> Any:
        # An iterator makes one event, just before it makes its workers.
        options, is_off = self._options, self._is_off()
        found = under_construction() if options.device or options.seed is not None else None
        if found and self._progress and self._progress is not LoaderState.of(found[1]).progress:
            self._progress.note_copy()
        if is_off:
            if found:
                OffRingDriver(*found, options)
            return self.get_context().Event()
        if self._chooses_workers:
            choose_worker_count(self._counters)
        return RingEvent()

    def Process(
        self,
        group: None = None,
        target: Callable[..., object] | None = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        daemon: bool | None = None,
    ) -> Any:
        args, kwargs = tuple(args), dict(kwargs or {})
        process = None
        if not self._is_off():
            method = mp.standard_method(multiprocessing.get_context(self.get_start_method()))
            options = replace(self._options, start_method=method)
            choices = Choices(self._chooses_workers, self._chooses_prefetch)
            process = worker_process(target, args, kwargs, options, self._counters, choices)
        if process is None:
            return self.get_context().Process(group, target, name, args, kwargs, daemon=daemon)
        process.name = name or process.name
        process.daemon = bool(daemon)
        return process
