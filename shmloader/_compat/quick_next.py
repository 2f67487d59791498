"""torch's `__next__`, with a cheaper call for the profiler's label around it.

`record_function` goes through the dispatcher twice, which takes a quarter of a tiny batch's time.
Each of torch's profilers still sees the label, and so does an execution trace.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler
from torch.compiler import is_compiling
from torch.utils.data import dataloader

from shmloader._compat.lookup import IS_TESTED_TORCH, is_original, need


def can_replace_next(cls: Any) -> bool:
    return (
        IS_TESTED_TORCH
        and is_original(cls.__next__, dataloader, "__next__")
        and is_original(getattr(profiler.record_function, "__enter__", None), profiler, "__enter__")
    )


def suits(iterator: Any) -> bool:
    """Not a stream with a length: torch warns of a wrong one at the line that called `__next__`."""
    return can_replace_next(type(iterator)) and iterator._IterableDataset_len_called is None


def quick_next(base: Any) -> Callable[[Any], Any]:
    """The `__next__` for a subclass of `base`, which is the class of an iterator that `suits`."""
    torchs_next, torchs_label = base.__next__, profiler.record_function
    begin_label = torch._C._autograd._record_function_with_args_enter
    end_label = torch._C._autograd._record_function_with_args_exit
    uncompiled_next = need("torch", "_disable_dynamo")(lambda self: base.__next__(self))

    def __next__(self: Any) -> Any:
        if is_compiling():  # It would trace the whole driver, and warn of each call that it cannot.
            return uncompiled_next(self)
        if (
            profiler._is_profiler_enabled  # Some of its back ends do more with a label.
            or base.__next__ is not torchs_next
            or profiler.record_function is not torchs_label
            or self._IterableDataset_len_called is not None
            or self._sampler_iter is None
        ):
            return base.__next__(self)
        label = begin_label(self._profile_name)
        try:
            batch = self._next_data()
            self._num_yielded += 1
            return batch
        finally:
            end_label(label)

    return __next__
