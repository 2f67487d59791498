"""Tells whether a call drew from the global random generators.

Asking Python's and NumPy's for their states takes 100 µs, twice for each miss. Both keep the state
inside the generator's object, so we compare that object's bytes, which takes 1 µs. A trial first
shows that each kind of draw changes those bytes.
"""

from __future__ import annotations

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


@functools.lru_cache(8)
def _body(value: object) -> ctypes.Array[ctypes.c_char]:
    """An object's memory, after its reference count and its type. Read it while holding `value`."""
    header = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - header)).from_address(id(value) + header)


def _python_state(generator: Any) -> tuple[Any, ...]:
    return _body(generator).raw, generator.gauss_next


def _numpy_state(generator: np.random.RandomState, bits: object) -> tuple[Any, ...]:
    return _body(generator).raw, _body(bits).raw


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
