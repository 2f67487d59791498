"""Runs code in the trainer so that it neither reads nor moves the trainer's generators."""

import pickle
import zlib
from typing import Any

import torch

from shmloader._generators import GLOBAL, get_state, set_state
from shmloader._seeding.keys import number_for, seeding_function

SavedStates = list[tuple[Any, Any]]


def save_states(generators: dict[str, Any]) -> SavedStates:
    return [(it, get_state(it)) for it in generators.values()]


def restore_states(saved: SavedStates) -> None:
    for generator, state in saved:
        set_state(generator, state)


class OwnDraws:
    """Inside each `with`, the generators go on with one series that comes from `key`.

    `held` are a sampler's own. Ranks may have seeded those differently, so that counts too.
    """

    def __init__(self, key: str, held: dict[str, Any]) -> None:
        self._generators = GLOBAL | held
        self._keys = {path: f"{key}/{path}" for path in GLOBAL}
        self._keys |= {path: f"{key}/{path}/{_origin(it)}" for path, it in held.items()}
        self._inside: SavedStates = []

    def __enter__(self) -> None:
        self._outside = save_states(self._generators)
        restore_states(self._inside)
        for path, generator in self._generators.items() if not self._inside else ():
            seeding_function(generator)(number_for(self._keys[path]))

    def __exit__(self, *error: object) -> None:
        self._inside = save_states(self._generators)
        restore_states(self._outside)


def _origin(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    return zlib.crc32(pickle.dumps(get_state(generator), 4))
