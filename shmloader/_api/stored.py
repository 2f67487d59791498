"""Migrates the loaders that release 890186a stored, which were plain DataLoaders with marks."""

import gc
import sys
from typing import Any

from torch.utils.data import DataLoader


def migrate_loaders() -> None:
    """Call this as a context of that release is unpickled.

    Any loader that holds the context exists by then, but has not yet been given its state.
    """
    for found in gc.get_referrers(DataLoader):
        if type(found) is DataLoader and not vars(found):
            found.__class__ = _AwaitingState


class _AwaitingState(DataLoader[Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        is_marked = state.keys() & {"_shmloader_keep_ring", "_shmloader_device_of"}
        # By its public name, as that class imports the context.
        loader: Any = self
        loader.__class__ = sys.modules["shmloader"].RingLoader if is_marked else DataLoader
        if context := vars(self).pop("_shmloader_device_of", None):
            loader._keep_stock_with(context._options, self.multiprocessing_context)
