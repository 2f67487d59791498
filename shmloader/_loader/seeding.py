"""What every kind of driver does for `seed=`."""

from typing import Any

from shmloader._compat.driven import HasOwnOrder
from shmloader._errors import warn
from shmloader._loader.loader_state import LoaderState
from shmloader._seeding.order import Samplers
from shmloader._seeding.progress import Epoch


def begin_seeded_epoch(loader: Any, seed: int) -> Epoch:
    samplers = loader._order() if isinstance(loader, HasOwnOrder) else Samplers(loader)
    return LoaderState.of(loader).progress.begin_epoch(samplers, seed)


def seed_for(seed: int | None, is_stream: bool) -> int | None:
    if seed is None or not is_stream:
        return seed
    warn(
        "seed has no effect on an IterableDataset, whose samples have no indices. This loader's "
        "draws are as on stock."
    )
    return None
