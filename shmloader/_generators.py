"""The kinds of random generator that a program may hold, and the state of each."""

import random
from typing import Any

import numpy as np
import torch

_KINDS = (
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
)


# The ones behind `random.random`, `np.random.rand` and `torch.rand`.
GLOBAL: dict[str, Any] = {
    "random": vars(random)["random"].__self__,
    "np.random": vars(np.random)["rand"].__self__,
    "torch": torch.default_generator,
}


def global_generator(name: str) -> Any:
    return GLOBAL[name]


def is_generator(value: Any) -> bool:
    """False for `random.SystemRandom`, which has no state, and for a GPU's generator."""
    kind = type(value)
    if issubclass(kind, torch.Generator):
        return bool(value.device.type == "cpu")
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)


def get_state(generator: Any) -> Any:
    """A value that pickles quickly, and is equal for equal states."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        return _packed(generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return _packed(bits.state), getattr(bits._seed_seq, "n_children_spawned", 0)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_unpacked(state))
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state, spawned = _unpacked(state[0]), state[1]
        # `Generator.spawn` goes by this count, which has no setter.
        if spawned != getattr(sequence := bits._seed_seq, "n_children_spawned", spawned):
            sequence.__init__(**sequence.state | {"n_children_spawned": spawned})


def _packed(state: Any) -> Any:
    if type(state) is dict:
        return {name: _packed(part) for name, part in state.items()}
    return (state.tobytes(), state.dtype.str) if type(state) is np.ndarray else state


def _unpacked(state: Any) -> Any:
    if type(state) is dict:
        return {name: _unpacked(part) for name, part in state.items()}
    return np.frombuffer(*state) if type(state) is tuple else state
