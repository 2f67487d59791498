"""install() and uninstall(): the ring for loaders that other code constructs."""

import torch

from shmloader._api import fallback, patches
from shmloader._api.context import RingContext
from shmloader._options import Options


def install(
    start_method: str | None = None,
    *,
    ring_bytes: int | str | None = None,
    stall_warning: float | None = Options.stall_warning,
    max_restarts: int = 0,
    max_bad_samples: int = 0,
    sample_timeout: float | None = None,
    device: torch.device | str | int | None = None,
    seed: int | None = None,
) -> None:
    """From now on, every DataLoader in this process starts its workers on the ring.

    Takes the arguments of `RingContext`. A loader keeps a start method or a `RingContext` that it
    was given. A second call replaces the settings.
    """
    options = RingContext(
        start_method,
        ring_bytes=ring_bytes,
        stall_warning=stall_warning,
        max_restarts=max_restarts,
        max_bad_samples=max_bad_samples,
        sample_timeout=sample_timeout,
        device=device,
        seed=seed,
    )._options
    fallback.must_use_stock(options)  # For its warning or its error, which should come now.
    patches.apply(options)


def uninstall() -> None:
    """Undo `install()`. Workers that are already running stay on the ring."""
    patches.undo()
