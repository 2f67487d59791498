"""The states of the three generators that torch's worker loop seeds."""

import pickle
import random
from typing import Any

import numpy as np
import torch


class RandomStates:
    """Saving a state that has not changed is cheaper than saving a new one."""

    def __init__(self) -> None:
        self._python: tuple[Any, bytes] = None, b""

    def save(self) -> tuple[bytes, ...]:
        if (state := random.getstate()) != self._python[0]:
            self._python = state, pickle.dumps(state)
        torchs = torch.default_generator.get_state().numpy().tobytes()
        return self._python[1], _save_numpy(), torchs


def _save_numpy() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    if isinstance(key := state["state"].get("key"), np.ndarray) and key.dtype == np.uint32:
        state["state"]["key"] = key.tobytes()  # An array takes many times as long to pickle.
    return pickle.dumps(state)


def restore(states: tuple[bytes, ...]) -> None:
    python, numpy = map(pickle.loads, states[:2])
    if isinstance(key := numpy["state"].get("key"), bytes):
        numpy["state"]["key"] = np.frombuffer(key, np.uint32)
    random.setstate(python)
    np.random.set_state(numpy)
    torch.default_generator.set_state(torch.frombuffer(bytearray(states[2]), dtype=torch.uint8))
