"""Seeds every generator from a sample's key: the seed, the epoch, its position and its index."""

import functools
import random
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from shmloader._dataset.inner import innermost, sole_part
from shmloader._generators import GLOBAL, get_state
from shmloader._seeding.held import Parts, generators_of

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


class _Generators:
    """The global ones, and those of one dataset or of the collate function.

    That object may make a generator on first use. So we look again after its first call, and the
    caller repeats that call if there is a new generator.
    """

    def __init__(self, find: Callable[[bool], dict[str, Any]]) -> None:
        """`find` is told whether the object has been called."""
        self._find, self.is_new = find, True
        self.found: dict[str, Any] = {}
        self._finds_more()

    def _finds_more(self) -> bool:
        known, self.found = self.found, GLOBAL | self._find(not self.is_new)
        self.seeders = [(seeding_function(it), number_for(path)) for path, it in self.found.items()]
        return any(it is not known.get(path) for path, it in self.found.items())

    def end_first_call(self) -> bool:
        self.is_new = False
        return self._finds_more()


class Seeder:
    """Loads samples, each with its own draws. Make one for an epoch, and set `keys` for a task."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._sole_part = sole_part(dataset)
        self._parts: dict[int, _Generators] = {}  # By id. A ConcatDataset may have thousands.
        self._find: Callable[[Any, bool], dict[str, Any]] = Parts().generators_of
        if self._sole_part is not None:
            self._find = lambda part, _: generators_of(part, None)
        is_torchs = collate is default_collate or collate is default_convert
        self._of_collate = (
            None if is_torchs else _Generators(lambda _: generators_of(None, collate))
        )
        self.keys = Keys("", 0, 1)
        # If a dict, it gets each generator and its state by id, before that is first seeded.
        self.earlier: dict[int, tuple[Any, Any]] | None = None

    def _generators_of(self, part: Any) -> _Generators:
        if id(part) not in self._parts:
            self._parts[id(part)] = _Generators(functools.partial(self._find, part))
        return self._parts[id(part)]

    def _seed(self, generators: _Generators, place: int, subject: str) -> None:
        if (earlier := self.earlier) is not None:
            for generator in generators.found.values():
                if id(generator) not in earlier:
                    earlier[id(generator)] = generator, get_state(generator)
        epoch, first, stride = self.keys
        number = number_for(f"{epoch}/{first + place * stride}/{subject}")
        for seed, salt in generators.seeders:
            seed(number ^ salt)

    def load(self, dataset: Any, index: Any, place: int) -> Any:
        """`place` counts from the task's first sample."""
        part = innermost(dataset, index)[0] if self._sole_part is None else self._sole_part
        self._seed(generators := self._generators_of(part), place, _text(index))
        sample = dataset[index]
        if generators.is_new and generators.end_first_call():
            return self.load(dataset, index, place)
        return sample

    def load_many(self, dataset: Any, indices: Any) -> Any:
        self._seed(generators := self._generators_of(dataset), 0, _text(next(iter(indices), None)))
        samples = dataset.__getitems__(indices)
        if generators.is_new and generators.end_first_call():
            return self.load_many(dataset, indices)
        return samples

    def before_collate(self) -> None:
        if self._of_collate:
            self._seed(self._of_collate, 0, "collate")

    def must_repeat_task(self) -> bool:
        """Call this after the collate function."""
        generators = self._of_collate
        return generators is not None and generators.is_new and generators.end_first_call()
