"""Follows an index through Subset and ConcatDataset, to the dataset that has the sample.

A subclass with its own `__getitem__` may read an index in another way, so it is not entered.
"""

import bisect
import contextlib
import operator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from shmloader._indices import short_form


def _is_a(dataset: Any, cls: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is cls.__getitem__


def sole_part(dataset: Any) -> Any:
    """The dataset that has every sample, or None if that depends on the index."""
    while _is_a(dataset, Subset):
        dataset = dataset.dataset
    return None if _is_a(dataset, ConcatDataset) else dataset


def innermost(dataset: Any, index: Any) -> tuple[Any, Any, str]:
    """The dataset, the index there, and the way to it."""
    path = ""
    with contextlib.suppress(Exception):  # Loading such an index gives its own error.
        while True:
            if _is_a(dataset, Subset):
                index, dataset = dataset.indices[operator.index(index)], dataset.dataset
                path += ".dataset"
            elif _is_a(dataset, ConcatDataset):
                index, ends = range(len(dataset))[index], dataset.cumulative_sizes
                part = bisect.bisect_right(ends, index)
                index, dataset = index - (part and ends[part - 1]), dataset.datasets[part]
                path += f".datasets[{part}]"
            else:
                break
    return dataset, index, path


def describe_inner(dataset: Any, index: Any) -> str:
    """Such as " (index 3 of the Files at dataset.datasets[1])", or "" if nothing is wrapped."""
    dataset, index, path = innermost(dataset, index)
    kind = type(dataset).__qualname__
    return path and f" (index {short_form(index)!r} of the {kind} at dataset{path})"
