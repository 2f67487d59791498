"""Loads a task's samples in a worker that can be replaced, and puts good ones in place of bad."""

import contextlib
from typing import Any, NoReturn

import numpy as np
import torch

from shmloader import _core
from shmloader._codec.sample_errors import SampleError
from shmloader._indices import index_key, list_of
from shmloader._recovery.messages import Finding
from shmloader._recovery.random_states import RandomStates, States
from shmloader._seeding.apart import restore_states
from shmloader._worker.config import WorkerConfig
from shmloader._worker.samples import SampleLoader

# How often a call of `__getitems__` is tried again although none of its samples fails alone.
_MOST_PASSING_ERRORS = 8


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
        self.fatal: set[Any] = set()  # The keys of indices that have killed a worker in this epoch.
        self.spares: list[Any] = []  # Indices that stand in if a whole batch is bad.
        self.is_suspect = False  # Whether this task has killed a worker in a call for many samples.
        self.findings: list[Finding] = []  # Of the last task.
        # By key, the errors in this task since it last loaded alone. Two make a sample bad.
        self._errors: dict[Any, list[SampleError]] = {}
        self._failures, self._is_first_task = 0, False
        self._candidates: list[Any] = []  # The task's indices, and then the spares.
        self._task: Any = None
        self._chosen: list[int] = []  # Positions among the candidates.

    def begin_epoch(self, dataset: Any, collate: Any, batched: bool, is_stream: bool) -> None:
        super().begin_epoch(dataset, collate, batched, is_stream)
        if not is_stream and not self._is_seeded:  # A stream's generators are part of its state.
            self._random.watch(dataset, collate)
            self._is_first_task = True

    def resume(self, states: States) -> None:
        if not self._is_seeded:
            self._random.resume(states)

    def begin_rehearsal(self, states: States) -> None:
        self._random.set(states)

    def must_load_again(self) -> bool:
        if is_due := self._random.may_have_been_seeded_again():
            self._random.rewind()
        return is_due or super().must_load_again()

    def end_task(self, is_start: bool) -> States:
        """`is_start` is True for the start of an epoch, which loads nothing."""
        if self._is_first_task and not is_start:
            self._is_first_task = False
            self._random.note_first_task()
        return {} if self._is_seeded else self._random.changes()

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
            self._try_each_and_exit(dataset, len(wanted))
        if self._many_at_once:
            samples = self._load_at_once(dataset, indices, len(wanted))
        else:
            samples = self._load_each(dataset, len(wanted))
        self._endpoint.end_sample()
        self.meter.end()
        self.ready = None
        return samples if self._batched else samples[0]

    def _try_each_and_exit(self, dataset: Any, count: int) -> NoReturn:
        """If a sample kills this worker, the trainer learns which.

        These calls may change anything in the dataset, so the next successor loads the batch.
        """
        for position in range(count):
            if not self._is_bad(position):
                with contextlib.suppress(Exception):
                    self._call(dataset, [position])
        self._endpoint.end_sample()
        raise SystemExit

    def _load_each(self, dataset: Any, count: int) -> list[Any]:
        """A failed try must leave no trace in the draws.

        Saving the states before each sample is slow, so we start that at a task's first failure,
        and load the samples before that one again. A first task may make generators, which could
        not be rewound so far.
        """
        samples: list[Any] = []
        self._chosen, saves = list(range(count)), self._is_first_task
        while (place := len(samples)) < count:
            self._chosen[place] = position = self._good_for(place, count)
            before, failures = self._random.snapshot() if saves else [], self._failures
            sample = self._load_one(dataset, place, position)
            if self._failures == failures:
                samples.append(sample)
                if self._errors:
                    self._errors.pop(index_key(self._candidates[position]), None)
            elif saves or self._is_seeded:
                restore_states(before)
            else:
                samples, saves = [], True
                self._random.rewind()
        self._note_findings()
        return samples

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

    def _good_for(self, place: int, count: int) -> int:
        """A bad sample gets the next good one of its batch, or else the first good spare."""
        if not self._is_bad(place):
            return place
        order: tuple[int, ...] = (
            *range(place, count),
            *range(place),
            *range(count, len(self._candidates)),
        )
        for position in order:
            if not self._is_bad(position):
                return position
        self.findings = [self._finding(it, None) for it in range(count)]
        raise NoStandIn

    def _note_findings(self) -> None:
        replaced = (pair for pair in enumerate(self._chosen) if pair[0] != pair[1])
        self.findings = [
            self._finding(place, index_key(self._candidates[good])) for place, good in replaced
        ]

    def _finding(self, place: int, stand_in: Any) -> Finding:
        key = index_key(self._candidates[place])
        return Finding(key, self._errors.get(key, [None])[-1], stand_in)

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

    def _load_at_once(self, dataset: Any, indices: Any, count: int) -> Any:
        passing = 0
        while True:
            self._chosen = [self._good_for(place, count) for place in range(count)]
            self._note_findings()
            failures = self._failures
            try:
                return self._call(dataset, self._chosen, None if self.findings else indices)
            except StopIteration:
                raise
            except Exception:
                if passing >= _MOST_PASSING_ERRORS:
                    raise
                self._split(dataset, list(dict.fromkeys(self._chosen)))
            passing += self._failures == failures
            self._random.rewind()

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
            if not isinstance(error, StopIteration):
                self._split(dataset, positions)

    def _note_failure(self, position: int) -> None:
        index = self._candidates[position]
        error = SampleError(self.worker, f"While loading {self.describe([index])}")
        self._errors.setdefault(index_key(index), []).append(error)
        self._failures += 1
