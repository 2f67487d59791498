"""Finds the tensors of a batch, in the containers that `pin_memory` knows and in dataclasses."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from shmloader._attributes import attributes
from shmloader._device.regions import is_plain

_NEVER_CONTAINERS = {int, float, bool, str, bytes, bytearray, memoryview, range, type(None)}


class Parts(NamedTuple):
    """What a value consists of. `join` gets the items as moved, and gives the value as moved."""

    items: Sequence[Any]
    join: Callable[[list[Any]], Any]


class Contents:
    """The plain tensors of a batch. Each container is read once, and none is changed.

    `take_apart` gets each other tensor, and each object that can pin and move itself, such as a
    PyG graph or a TensorDict.
    """

    def __init__(self, batch: Any, take_apart: Callable[[Any], Parts]) -> None:
        self._batch, self._take_apart = batch, take_apart
        self.tensors: list[torch.Tensor] = []
        # By id: whether anything in the value moves.
        self._moves: dict[int, bool] = {}
        # So that no id is used again: a mapping may make its values as it is read.
        self._kept: list[Any] = []
        # What must be rebuilt, each after all that it holds. A plain dict, list or tuple has None.
        self._holders: list[tuple[Any, Parts | None]] = []
        self._visit((batch,))

    def rebuilt(self, moved: dict[int, Any]) -> Any:
        """The batch over other tensors. `moved` has them by the ids of `tensors`, and grows."""
        get = moved.get
        for value, parts in self._holders:
            if parts:
                moved[id(value)] = parts.join([get(id(it), it) for it in parts.items])
            elif type(value) is dict:
                moved[id(value)] = {key: get(id(it), it) for key, it in value.items()}
            else:
                moved[id(value)] = type(value)(map(get, map(id, value), value))
        return get(id(self._batch), self._batch)

    def _visit(self, values: Iterable[Any]) -> bool:
        """Whether anything in `values` moves."""
        moves, any_moves = self._moves, False
        for value in values:
            if type(value) in _NEVER_CONTAINERS:
                continue
            if (key := id(value)) in moves:
                any_moves |= moves[key]
            elif is_plain(value):
                self.tensors.append(value)
                any_moves = moves[key] = True
            else:
                moves[key] = False  # A container may hold itself.
                if self._open(value):
                    any_moves = moves[key] = True
        return any_moves

    def _open(self, value: Any) -> bool:
        cls, parts = type(value), None
        if cls is dict:
            moves = self._visit(value.values())
        elif cls is list or cls is tuple:
            moves = self._visit(value)
        else:
            moves_itself = _moves_itself(value)
            parts = self._take_apart(value) if moves_itself else _parts_of_container(value)
            self._kept.append((value, parts))
            moves = self._visit(parts.items) or moves_itself
        if moves:
            self._holders.append((value, parts))
        return moves


def _moves_itself(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    cls = type(value)
    return hasattr(cls, "pin_memory") and hasattr(cls, "to") and cls is not PackedSequence


def _parts_of_container(value: Any) -> Parts:
    if isinstance(value, PackedSequence):  # Its batch_sizes must stay on the CPU.
        return Parts(
            (value.data, *value[2:]), lambda new: type(value)(new[0], value.batch_sizes, *new[1:])
        )
    items: dict[Any, Any] = {}
    rebuild = _record_with
    if isinstance(value, Mapping):
        items, rebuild = dict(value.items()), _mapping_with
    elif isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        items, rebuild = dict(enumerate(value)), _sequence_with
    elif dataclasses.is_dataclass(type(value)) or hasattr(type(value), "pin_memory"):
        items = attributes(value)

    def join(moved: list[Any]) -> Any:
        pairs = zip(items, moved, strict=True)
        changed = {key: new for key, new in pairs if new is not items[key]}
        return rebuild(value, items, changed) if changed else value

    return Parts(list(items.values()), join)


def _mapping_with(value: Any, items: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, MutableMapping):
        with contextlib.suppress(TypeError):  # A subclass of dict may be frozen.
            return _with_items(value, changed)
    return _like(type(value), items | changed)


def _sequence_with(value: Any, items: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, MutableSequence):
        with contextlib.suppress(TypeError):
            return _with_items(value, changed)
    new = list((items | changed).values())
    return type(value)(*new) if hasattr(value, "_fields") else _like(type(value), new)


def _record_with(value: Any, items: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    clone = copy.copy(value)
    for name, field in changed.items():
        object.__setattr__(clone, name, field)  # The class may be frozen.
    return clone


def _with_items(container: Any, changed: dict[Any, Any]) -> Any:
    clone = copy.copy(container)
    is_a_wrapper = not isinstance(container, (dict, list))
    for name, part in attributes(clone).items():
        is_shared = is_a_wrapper and part is getattr(container, name, None)
        if name in changed and part is container[name]:  # Its items are also its attributes.
            object.__setattr__(clone, name, changed[name])
        elif is_shared and isinstance(part, (MutableMapping, MutableSequence)):
            # A wrapper's copy may share the container that holds its items.
            object.__setattr__(clone, name, copy.copy(part))
    for key, item in changed.items():
        clone[key] = item
    return clone


def _like(cls: Any, plain: Any) -> Any:
    try:
        return cls(plain)
    except TypeError:
        return plain  # As with `pin_memory`.
