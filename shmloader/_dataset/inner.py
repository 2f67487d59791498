"""Follows an index through Subset and ConcatDataset, to the dataset that has the sample."""

import bisect
import contextlib
import operator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from shmloader._indices import short_form


def describe_inner(dataset: Any, index: Any) -> str:
    """Such as " (index 3 of the Files at dataset.datasets[1])", or "" if nothing is wrapped."""
    path = ""
    with contextlib.suppress(Exception):  # An index that is out of range is an error already.
        while True:
            # A subclass with its own `__getitem__` may read an index in another way.
            method = type(dataset).__getitem__
            if method is Subset.__getitem__:
                index, dataset = dataset.indices[operator.index(index)], dataset.dataset
                path += ".dataset"
            elif method is ConcatDataset.__getitem__:
                index, ends = range(len(dataset))[index], dataset.cumulative_sizes
                part = bisect.bisect_right(ends, index)
                index, dataset = index - [0, *ends][part], dataset.datasets[part]
                path += f".datasets[{part}]"
            else:
                kind = type(dataset).__qualname__
                return path and f" (index {short_form(index)!r} of the {kind} at dataset{path})"
    return ""
