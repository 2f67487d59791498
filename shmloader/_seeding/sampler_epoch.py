"""The epoch that the program has given a sampler with `set_epoch`, as Lightning does."""

import functools
import numbers
from types import SimpleNamespace
from typing import Any

from torch.utils.data import Sampler


class _Untold(int):
    """An epoch that the program has not set. A call of `set_epoch` leaves a plain int."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class SamplerEpoch:
    """Goes by the first of `samplers` that has DistributedSampler's `set_epoch` and `epoch`."""

    def __init__(self, samplers: list[Any]) -> None:
        self._samplers = samplers

    def listen(self) -> None:
        """Give `set_epoch` to a sampler that has none. Its pickle must name no class of ours."""
        for sampler in self._samplers:
            if isinstance(sampler, Sampler) and not hasattr(sampler, "set_epoch"):
                vars(sampler)["set_epoch"] = functools.partial(setattr, SimpleNamespace(), "epoch")

    def _find(self) -> tuple[Any, Any]:
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                is_ours = isinstance(set_epoch, functools.partial) and set_epoch.func is setattr
                epoch = getattr(set_epoch.args[0] if is_ours else sampler, "epoch", None)
                if isinstance(epoch, numbers.Integral):
                    return set_epoch, epoch
        return None, None

    def get(self) -> int | None:
        epoch = self._find()[1]
        return None if epoch is None else int(epoch)

    def mark_untold(self) -> None:
        """Lets `told` tell a new sampler's epoch 0 from a later `set_epoch(0)`."""
        set_epoch, epoch = self._find()
        if epoch == 0:
            set_epoch(_Untold(0))

    def told(self) -> int | None:
        return None if type(self._find()[1]) is _Untold else self.get()

    def restore(self, epoch: int) -> None:
        if set_epoch := self._find()[0]:
            set_epoch(_Untold(epoch))
