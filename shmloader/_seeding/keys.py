"""Seeds every generator from a sample's key: the seed, the epoch, its position and its index."""

import functools
import random
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from shmloader._generators import GLOBAL
from shmloader._seeding.walk import generators_of

_32_BITS, _64_BITS, _128_BITS = ((1 << bits) - 1 for bits in (32, 64, 128))
_SCALARS = {int, str, float, bool, bytes}


class Keys(NamedTuple):
    """Those of one task's samples. Sample number `n` has the position `first + n * stride`."""

    epoch: str  # It names the seed too.
    first: int
    stride: int


def number_for(key: str) -> int:
    """256 bits. A stored state must resume with the same draws, so this must never change."""
    return int.from_bytes(
        blake2b(key.encode(errors="surrogatepass"), digest_size=32).digest(), "little"
    )


def _text(index: Any) -> str:
    """Leaves out other objects, whose text may hold an address."""
    if type(index) in _SCALARS:
        return repr(index)
    if isinstance(index, (np.generic, np.ndarray, torch.Tensor)):
        index = index.tolist()
    if isinstance(index, (list, tuple)):
        return f"({','.join(map(_text, index))})"
    return repr(index) if type(index) in _SCALARS else ""


def seeding_function(generator: Any) -> Callable[[int], object]:
    """It takes a result of `number_for`."""
    if isinstance(generator, random.Random):
        return lambda number: generator.seed(number & _64_BITS)
    if isinstance(generator, torch.Generator):
        return lambda number: generator.manual_seed(number >> 64 & _32_BITS)
    if not isinstance(generator, np.random.RandomState):
        return functools.partial(_seed_bits, getattr(generator, "bit_generator", generator))
    bits = generator._bit_generator
    if isinstance(bits, np.random.MT19937):
        return lambda number: generator.seed(number >> 96 & _32_BITS)
    return lambda number: generator.set_state(
        np.random.RandomState(type(bits)(number)).get_state(legacy=False)
    )


def _seed_bits(bits: Any, number: int) -> None:
    if type(bits) is np.random.PCG64:  # The usual kind. Making a new one takes ten times as long.
        state: Any = {"state": number & _128_BITS, "inc": number >> 128 | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(number).state


class Seeder:
    """Loads samples, each with its own draws. Make one for each epoch, and set `keys` for a task.

    A dataset or a collate function may make a generator on first use. So we look again after the
    first call of each, and repeat that call if there is a new generator.
    """

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._holders = dataset, collate
        self._collate_draws = collate is not default_collate and collate is not default_convert
        self._has_loaded, self._has_collated = False, not self._collate_draws
        self.keys = Keys("", 0, 1)
        self.generators: dict[str, Any] = {}
        self._finds_more()

    def _finds_more(self) -> bool:
        known, self.generators = self.generators, GLOBAL | generators_of(*self._holders)
        self._seeders = [
            (seeding_function(it), number_for(path)) for path, it in self.generators.items()
        ]
        return any(it is not known.get(path) for path, it in self.generators.items())

    def _seed(self, place: int, subject: str) -> None:
        epoch, first, stride = self.keys
        number = number_for(f"{epoch}/{first + place * stride}/{subject}")
        for seed, salt in self._seeders:
            seed(number ^ salt)

    def load(self, dataset: Any, index: Any, place: int) -> Any:
        """`place` counts from the task's first sample."""
        self._seed(place, _text(index))
        sample = dataset[index]
        if self._has_loaded or not self._must_load_again():
            return sample
        return self.load(dataset, index, place)

    def load_many(self, dataset: Any, indices: Any) -> Any:
        self._seed(0, _text(next(iter(indices), None)))
        samples = dataset.__getitems__(indices)
        if self._has_loaded or not self._must_load_again():
            return samples
        return self.load_many(dataset, indices)

    def _must_load_again(self) -> bool:
        self._has_loaded = True
        return self._finds_more()

    def before_collate(self) -> None:
        if self._collate_draws:
            self._seed(0, "collate")

    def must_repeat_task(self) -> bool:
        """Call this after the collate function."""
        has_collated, self._has_collated = self._has_collated, True
        return not has_collated and self._finds_more()
