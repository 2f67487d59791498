"""A shared-memory ring transport for PyTorch's DataLoader."""

import importlib as _importlib
import os as _os_module
import typing as _typing

from shmloader._errors import SegmentError, SerializationError, ShmLoaderError, WorkerDiedError

if _os_module.path.isfile(f"{__path__[0]}/../csrc/python/module.cpp"):
    # This is the source folder, found first because Python started in the checkout. The compiled
    # module is in the installed copy.
    __path__ = _importlib.import_module("pkgutil").extend_path(__path__, __name__)

__all__ = [
    "RingContext",
    "RingLoader",
    "SeededLoader",
    "SegmentError",
    "SerializationError",
    "SharedCache",
    "SharedList",
    "ShmLoaderError",
    "Stats",
    "WorkerDiedError",
    "empty",
    "install",
    "make_loader",
    "stats",
    "uninstall",
]

# Loaded on first use, so that `shmloader run` and `--help` do not wait for torch.
_LAZY = {
    "RingContext": "_api.context",
    "RingLoader": "_api.ring_loader",
    "SeededLoader": "_api.seeded_loader",
    "SharedCache": "_shared.cache.shared_cache",
    "SharedList": "_shared.shared_list",
    "Stats": "_stats",
    "empty": "_codec.empty",
    "install": "_api.install",
    "make_loader": "_api.loader",
    "stats": "_api.stats",
    "uninstall": "_api.install",
}

if _typing.TYPE_CHECKING:
    from shmloader._api.context import RingContext
    from shmloader._api.install import install, uninstall
    from shmloader._api.loader import make_loader
    from shmloader._api.ring_loader import RingLoader
    from shmloader._api.seeded_loader import SeededLoader
    from shmloader._api.stats import stats
    from shmloader._codec.empty import empty
    from shmloader._shared.cache.shared_cache import SharedCache
    from shmloader._shared.shared_list import SharedList
    from shmloader._stats import Stats
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'shmloader' has no attribute {name!r}")
        value = getattr(_importlib.import_module(f"shmloader.{_LAZY[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
