"""Loads a task's samples in a worker that can be replaced, and puts good ones in place of bad."""

from typing import Any

import numpy as np
import torch

from shmloader import _core
from shmloader._codec.sample_errors import SampleError
from shmloader._indices import describe_indices, index_key, list_of
from shmloader._seeding import random_states
from shmloader._worker.samples import SampleLoader


class NoStandIn(Exception):
    """Every sample of the batch is bad, and so is every spare."""


class ForgivingLoader(SampleLoader):
    """For a loader that restarts workers or, if `skips`, replaces bad samples.

    A batch depends only on the random states at its start and on which of its samples are bad.
    When a worker learns of a bad sample makes no difference, so a successor gives the same batch.
    """

    def __init__(self, endpoint: _core.WorkerEndpoint, worker: int, skips: bool) -> None:
        super().__init__(endpoint, worker)
        self._skips = skips
        # By key. The error is None if the trainer told us of the index.
        self.bad: dict[Any, SampleError | None] = {}
        self.spares: list[Any] = []  # Indices that stand in if a whole batch is bad.
        # Set before each task. A suspect task has killed a worker in a call for many samples.
        self.states: tuple[bytes, ...] = ()
        self.is_suspect = False
        # Of the last task: each bad index that was met, and its error.
        self.findings: list[tuple[Any, SampleError | None]] = []
        self._candidates: list[Any] = []  # The task's indices, and then the spares.
        self._task: Any = None
        self._chosen: list[int] = []  # Positions among the candidates.

    def load(self, dataset: Any, indices: Any) -> Any:
        if not self._skips and not self.is_suspect:
            self._chosen = []
            return super().load(dataset, indices)
        self.spent.free()
        wanted = list_of(indices, self._batched)
        self._candidates, self._task = wanted + self.spares, indices
        self.meter.begin()
        if self.is_suspect:
            for position in range(len(wanted)):
                if not self._is_bad(position):
                    self._find_culprits(dataset, [position])
            random_states.restore(self.states)
        while True:
            self._choose(len(wanted))
            known = len(self.bad)
            if self._many_at_once:
                samples = self._load_at_once(dataset, indices)
            else:
                samples = [self._load_one(dataset, position) for position in self._chosen]
            self._endpoint.end_sample()
            if len(self.bad) == known:
                self.meter.end()
                return samples if self._batched else samples[0]
            del samples
            random_states.restore(self.states)

    def loaded(self, indices: Any) -> list[Any]:
        chosen = [self._candidates[position] for position in self._chosen]
        return chosen or super().loaded(indices)

    def _index_at(self, position: int, indices: Any) -> Any:
        return self._candidates[position] if self._chosen else super()._index_at(position, indices)

    def _is_bad(self, position: int) -> bool:
        return bool(self.bad) and index_key(self._candidates[position]) in self.bad

    def _choose(self, count: int) -> None:
        """Each bad sample gets the next good one of its batch, or else the first good spare."""
        self._chosen = list(range(count))
        bad = list(filter(self._is_bad, self._chosen))
        keys = [index_key(self._candidates[position]) for position in bad]
        self.findings = [(key, self.bad[key]) for key in keys]
        for position in bad:
            order = (
                *range(position, count),
                *range(position),
                *range(count, len(self._candidates)),
            )
            good = next((other for other in order if not self._is_bad(other)), None)
            if good is None:
                raise NoStandIn
            self._chosen[position] = good

    def _load_one(self, dataset: Any, position: int) -> Any:
        if not self._is_bad(position):
            self._endpoint.begin_sample(position)
            try:
                return dataset[self._candidates[position]]
            except StopIteration:
                raise
            except Exception:
                self._note_bad(position)
            finally:
                self.meter.lap(self._candidates[position])
        return None

    def _load_at_once(self, dataset: Any, indices: Any) -> Any:
        known = len(self.bad)
        try:
            return self._call(dataset, self._chosen, None if self.findings else indices)
        except StopIteration:
            raise
        except Exception:
            if not self._skips:
                raise
            self._split(dataset, list(dict.fromkeys(self._chosen)))
        if len(self.bad) > known:
            return None
        # No sample fails on its own, so the error may have been a passing one.
        random_states.restore(self.states)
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
        return dataset.__getitems__(indices)

    def _split(self, dataset: Any, positions: list[int]) -> None:
        """The call for `positions` has raised. Call this while that exception is handled."""
        if len(positions) == 1:
            self._note_bad(positions[0])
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

    def _note_bad(self, position: int) -> None:
        index = self._candidates[position]
        context = f"While loading {describe_indices([index])}"
        self.bad[index_key(index)] = SampleError(self._worker, context)
