"""Loads a task's samples in a worker that can be replaced, and puts good ones in place of bad."""

from typing import Any

import numpy as np
import torch

from shmloader import _core
from shmloader._codec.sample_errors import SampleError
from shmloader._indices import index_key, list_of
from shmloader._recovery.messages import Finding
from shmloader._seeding.random_states import RandomStates, States
from shmloader._worker.config import WorkerConfig
from shmloader._worker.samples import SampleLoader


class NoStandIn(Exception):
    """Every sample of the batch is bad, and so is every spare."""


class ForgivingLoader(SampleLoader):
    """For a loader that restarts workers or replaces bad samples.

    A batch depends only on the random states at its start and on which of its samples are bad.
    When a worker learns of a bad sample makes no difference, so a successor gives the same batch.
    """

    def __init__(self, endpoint: _core.WorkerEndpoint, config: WorkerConfig) -> None:
        super().__init__(endpoint, config)
        self._random = RandomStates()
        self.states: States = {}  # At the start of the task. With a seed, none are needed.
        self.fatal: set[Any] = set()  # The keys of indices that have killed a worker in this epoch.
        self.spares: list[Any] = []  # Indices that stand in if a whole batch is bad.
        self.is_suspect = False  # Whether this task has killed a worker in a call for many samples.
        self.findings: list[Finding] = []  # Of the last task.
        # By key, the errors in this task. A sample is bad once it has raised twice.
        self._errors: dict[Any, list[SampleError]] = {}
        self._failures = 0
        self._candidates: list[Any] = []  # The task's indices, and then the spares.
        self._task: Any = None
        self._chosen: list[int] = []  # Positions among the candidates.

    def begin_epoch(self, dataset: Any, collate: Any, batched: bool, is_stream: bool) -> None:
        super().begin_epoch(dataset, collate, batched, is_stream)
        if not is_stream and not self._is_seeded:  # A stream's generators are part of its state.
            self._random.watch(dataset, collate)

    def resume(self, states: States) -> None:
        self._random.restore(states)
        self.states = states
        if not states:
            self.end_task()

    def end_task(self) -> None:
        if not self._is_seeded:
            self.states = self._random.save()

    def must_load_again(self) -> bool:
        if is_due := self._random.can_restore_more():
            self._rewind()
        return is_due or super().must_load_again()

    def _rewind(self) -> None:
        self._random.restore(self.states)

    def load(self, dataset: Any, indices: Any) -> Any:
        if not self._skips and not self.is_suspect:
            self._chosen = []
            return super().load(dataset, indices)
        self.spent.free()
        wanted = list_of(indices, self._batched)
        self._candidates, self._task, self._errors = wanted + self.spares, indices, {}
        if self.ready is None:
            self.meter.begin()
        if self.is_suspect:
            for position in range(len(wanted)):
                if not self._is_bad(position):
                    self._find_culprits(dataset, [position])
            self._rewind()
        while True:
            self._choose(len(wanted))
            failures = self._failures
            if self._many_at_once:
                samples = self._load_at_once(dataset, indices)
            else:
                samples = [self._load_one(dataset, *pair) for pair in enumerate(self._chosen)]
            self._endpoint.end_sample()
            if self._failures == failures:
                self.meter.end()
                self.ready = None
                return samples if self._batched else samples[0]
            del samples
            self._rewind()

    def loaded(self, indices: Any) -> list[Any]:
        chosen = [self._candidates[position] for position in self._chosen]
        return chosen or super().loaded(indices)

    def _index_at(self, position: int, indices: Any) -> Any:
        return self._candidates[position] if self._chosen else super()._index_at(position, indices)

    def load_claimed(self, indices: Any, first: int, seat: _core.BoardSeat) -> dict[int, Any]:
        self._chosen = []
        return super().load_claimed(indices, first, seat)

    def _is_fatal(self, index: Any) -> bool:
        return bool(self.fatal) and index_key(index) in self.fatal

    def _is_bad(self, position: int) -> bool:
        if not (self.fatal or self._errors):
            return False
        key = index_key(self._candidates[position])
        return key in self.fatal or len(self._errors.get(key, ())) > 1

    def _choose(self, count: int) -> None:
        """Each bad sample gets the next good one of its batch, or else the first good spare."""
        self._chosen = list(range(count))
        bad = list(filter(self._is_bad, self._chosen))
        keys = [index_key(self._candidates[position]) for position in bad]
        self.findings = [Finding(key, self._errors.get(key, [None])[-1], None) for key in keys]
        for number, position in enumerate(bad):
            order = (
                *range(position, count),
                *range(position),
                *range(count, len(self._candidates)),
            )
            good = next((other for other in order if not self._is_bad(other)), None)
            if good is None:
                raise NoStandIn
            self._chosen[position] = good
            stand_in = index_key(self._candidates[good])
            self.findings[number] = self.findings[number]._replace(stand_in=stand_in)

    def _load_one(self, dataset: Any, place: int, position: int) -> Any:
        if not self._is_bad(position):
            self._endpoint.begin_sample(position)
            try:
                if self.ready and place == position:
                    return self._ready_or_new(dataset, self._candidates[position], place)
                return self._one(dataset, self._candidates[position], place)
            except StopIteration:
                raise
            except Exception:
                self._note_failure(position)
            finally:
                if self.ready is None:
                    self.meter.lap(self._candidates[position])
        return None

    def _load_at_once(self, dataset: Any, indices: Any) -> Any:
        failures = self._failures
        try:
            return self._call(dataset, self._chosen, None if self.findings else indices)
        except StopIteration:
            raise
        except Exception:
            if not self._skips:
                raise
            self._split(dataset, list(dict.fromkeys(self._chosen)))
        if self._failures > failures:
            return None
        # No sample fails on its own, so the error may have been a passing one.
        self._rewind()
        return self._call(dataset, self._chosen, None if self.findings else indices)

    def _call(self, dataset: Any, positions: list[int], indices: Any = None) -> Any:
        if len(set(positions)) == 1:
            self._endpoint.begin_sample(positions[0])
        else:
            self._endpoint.begin_samples(len(positions))
        if indices is None:
            indices = [self._candidates[position] for position in positions]
            if isinstance(self._task, np.ndarray):
                indices = np.array(indices)
            elif isinstance(self._task, torch.Tensor):
                indices = torch.stack(indices)
        return self._many(dataset, indices)

    def _split(self, dataset: Any, positions: list[int]) -> None:
        """The call for `positions` has raised. Call this while that exception is handled."""
        if len(positions) == 1:
            self._note_failure(positions[0])
        else:
            self._find_culprits(dataset, positions[: len(positions) // 2])
            self._find_culprits(dataset, positions[len(positions) // 2 :])

    def _find_culprits(self, dataset: Any, positions: list[int]) -> None:
        try:
            self._call(dataset, positions)
        except Exception as error:
            error.__suppress_context__ |= error.__cause__ is None  # That is a larger call's error.
            if self._skips and not isinstance(error, StopIteration):
                self._split(dataset, positions)

    def _note_failure(self, position: int) -> None:
        index = self._candidates[position]
        error = SampleError(self.worker, f"While loading {self.describe([index])}")
        self._errors.setdefault(index_key(index), []).append(error)
        self._failures += 1
