"""The dict that SeededLoader.state_dict() gives. Users store it, so later releases must read it."""

from collections.abc import Mapping, Sized
from typing import Any

from shmloader._seeding.order import Order
from shmloader._seeding.progress import Place

_FORMAT = 1


def state_of(place: Place, order: Order, dataset: Any) -> dict[str, Any]:
    """torch.distributed.checkpoint needs the same keys before and after training."""
    return {
        "format": _FORMAT,
        "seed": order.seed,
        "dataset_length": len(dataset) if isinstance(dataset, Sized) else None,
        "order": order.describe(),
        **place._asdict(),
    }


def place_of(state: Any, order: Order, dataset: Any) -> Place:
    """Raises ValueError if the state does not fit."""
    if not isinstance(state, Mapping) or type(state.get("format")) is not int:
        raise ValueError(f"this is not the state_dict() of a SeededLoader: {state!r:.200}")
    if state["format"] > _FORMAT:
        raise ValueError(
            f"the state has format {state['format']}, and this shmloader reads only up to format "
            f"{_FORMAT}. Upgrade shmloader."
        )
    ours = state_of(Place(), order, dataset)
    for name in ours:
        value, is_count = state.get(name, ...), name in ("epoch", "position", "epochs_used")
        if value is ... or (is_count and not (type(value) is int and value >= 0)):
            raise ValueError(f"the state is damaged: it has no proper {name!r}")
    place = Place(*(state[name] for name in Place._fields))
    # Between epochs, a job may change its sampler, as Lightning does for a second rank.
    for name in ("seed", "dataset_length", "order")[: 3 if place.position else 2]:
        if state[name] != ours[name]:
            raise ValueError(
                f"the state does not fit this loader: its {name.replace('_', ' ')} is "
                f"{state[name]}, and the loader's is {ours[name]}."
            )
    return place
