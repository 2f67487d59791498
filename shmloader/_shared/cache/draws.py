"""Tells whether a call drew from the global random generators.

Asking Python's and NumPy's for their states takes 100 µs, twice for each miss. Both keep the state
inside the generator's object, so we compare that object's bytes, which takes 1 µs. A trial first
shows that each kind of draw changes those bytes.
"""

import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from shmloader._generators import GLOBAL, get_state

# NumPy 1.23 lacks this, and has no way to replace its global bit generator.
_global_bits = getattr(np.random, "get_bit_generator", lambda: None)


def global_states() -> tuple[Any, ...]:
    """Equal to an earlier result if nothing in this process has drawn since."""
    python, numpy, bits = GLOBAL["random"], GLOBAL["np.random"], _global_bits()
    is_quick = _bytes_show_draws()
    return (
        _python_state(python) if is_quick else get_state(python),
        _numpy_state(numpy, bits)
        if is_quick and type(bits) is np.random.MT19937
        else get_state(numpy),
        get_state(GLOBAL["torch"]),
    )


def _body(value: object) -> bytes:
    """An object's memory, after its reference count and its type."""
    header = object.__basicsize__
    return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)


def _python_state(generator: Any) -> tuple[Any, ...]:
    return _body(generator), generator.gauss_next


def _numpy_state(generator: np.random.RandomState, bits: object) -> tuple[Any, ...]:
    return _body(generator), _body(bits)


@functools.cache
def _bytes_show_draws() -> bool:
    python, bits = random.Random(0), np.random.MT19937(0)
    numpy = np.random.RandomState(bits)

    def changes(draw: Callable[[], object]) -> bool:
        before = _python_state(python), _numpy_state(numpy, bits)
        draw()
        return before != (_python_state(python), _numpy_state(numpy, bits))

    # Every second normal number is one that the generator had put aside.
    draws = [python.random, lambda: python.gauss(0, 1), numpy.rand, numpy.randn]
    return not changes(tuple) and all(changes(draw) for draw in draws for _ in range(2))
