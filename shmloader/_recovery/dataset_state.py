"""Lets a successor see a dataset's attributes as they were when the first workers started.

A worker does not see the trainer's later `dataset.set_epoch(3)`, so its successor must not either.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset

from shmloader._dataset.earlier import Earlier

# A longer list holds samples, and not datasets.
_MOST_WRAPPED = 10_000


class DatasetState:
    """Covers the dataset and the datasets that it wraps. It copies no attribute's value."""

    def __init__(self, dataset: Any) -> None:
        self.earlier: dict[int, Earlier] = {}  # By the id of each dataset.
        self._save(dataset)
        # A forked worker has the modes that were in force as it started.
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def _save(self, dataset: Any) -> None:
        attributes = getattr(dataset, "__dict__", None)
        if type(attributes) is not dict or id(dataset) in self.earlier:
            return
        self.earlier[id(dataset)] = Earlier(dataset, attributes.copy())
        for value in list(attributes.values()):
            is_group = (
                type(value) in (list, tuple)
                and 0 < len(value) < _MOST_WRAPPED
                and _is_dataset(value[0])
            )
            for inner in filter(_is_dataset, value if is_group else [value]):
                self._save(inner)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """These are the calling thread's alone."""
        with (
            torch.inference_mode(self._inference),
            torch.set_grad_enabled(self._grad),
            torch.autocast("cpu", *self._autocast),
        ):
            yield


def _is_dataset(value: object) -> bool:
    cls = type(value)
    is_indexed = hasattr(cls, "__getitem__") and hasattr(cls, "__len__")
    return Dataset in cls.__mro__ or (is_indexed and not issubclass(cls, (Mapping, torch.Tensor)))
