"""Sample indices, which a sampler may give as any kind of object."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shmloader._attributes import attributes, reachable

_MOST_SHOWN = 512
_KEY_DEPTH, _SHOWN_DEPTH = 8, 2
_SCALARS = {int, str, float, bool, bytes, type(None)}
_Join = Callable[[str, dict[Any, Any]], Any]


class FirstIndices(tuple[Any, ...]):
    """Stands for a batch that one call of the dataset loads. A stored Stats may name it."""


def list_of(indices: Any, batched: bool) -> list[Any]:
    """The index of each sample of a task. With batch_size=None, a task is one index."""
    return list(indices) if batched else [indices]


def snapshot(indices: Any) -> Any:
    """A sampler may change what it has yielded."""
    if type(indices) in _SCALARS:
        return indices
    if type(indices) is list and {*map(type, indices)} <= _SCALARS:
        return indices.copy()
    # deepcopy would copy all of the tensor that a tensor views.
    with contextlib.suppress(Exception):  # Sending it then fails too, with a better error.
        parts = reachable(indices).values()
        tensors = {id(it): it.clone() for it in parts if hasattr(it, "untyped_storage")}
        return copy.deepcopy(indices, tensors)
    return indices


def index_key(index: Any) -> Any:
    """A plain, hashable value that is equal for equal indices, in any process.

    An int or a str is its own key.
    """
    return _plain(index, _KEY_DEPTH, {}, _as_tuple)


def short_form(index: Any) -> Any:
    """Like the key, but only for showing: it leaves out the parts of the index's parts."""
    return _plain(index, _SHOWN_DEPTH, {}, _as_text)


def _as_tuple(kind: str, fields: dict[Any, Any]) -> Any:
    return (kind, *sorted(fields.items(), key=lambda field: str(field[0])))


def _as_text(kind: str, fields: dict[Any, Any]) -> Any:
    return repr(fields) if kind == "dict" else f"{kind}({fields})"


def _plain(index: Any, depth: int, seen: dict[int, Any], join: _Join) -> Any:
    """`seen` has what is spelled out already. An index may lead to its video's other frames."""
    if type(index) in _SCALARS:
        return index
    if hasattr(index, "tolist") or hasattr(index, "to_numpy"):
        index = (index if hasattr(index, "tolist") else index.to_numpy()).tolist()
        if type(index) in _SCALARS:
            return index
    kind = type(index).__name__
    if not depth:
        return kind
    if isinstance(index, (list, tuple)) and {*map(type, index)} <= _SCALARS:
        return tuple(index)
    if not isinstance(index, tuple):
        if _hashes_its_value(index):
            return index
        if id(index) in seen:
            return f"{kind} {seen[id(index)][0]}"
        seen[id(index)] = len(seen), index  # Holding the object keeps its id from being reused.
    if isinstance(index, (list, tuple)):
        return tuple(_plain(part, depth - 1, seen, join) for part in index)
    if not (fields := index if isinstance(index, Mapping) else _lasting_attributes(index)):
        return repr(index)
    return join(kind, {name: _plain(it, depth - 1, seen, join) for name, it in fields.items()})


def _hashes_its_value(part: Any) -> bool:
    """False if its hash depends on an address, as a tensor's does."""
    if type(part) in _SCALARS:
        return True
    if isinstance(part, tuple):
        return all(map(_hashes_its_value, part))
    try:
        if hash(part) in (id(part), object.__hash__(part)):
            return False
    except TypeError:
        return False
    fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    return all(_hashes_its_value(getattr(part, it.name, None)) for it in fields if it.compare)


def _lasting_attributes(index: Any) -> dict[str, Any]:
    """Without those that are there only once a sample has asked for them."""
    return {
        name: it
        for name, it in attributes(index).items()
        if not isinstance(getattr(type(index), name, None), functools.cached_property)
    }


def describe_indices(indices: Sequence[Any]) -> str:
    shown = ", ".join(repr(short_form(index)) for index in indices[:_MOST_SHOWN])
    more = f", ... {len(indices)} in all" if len(indices) > _MOST_SHOWN else ""
    return f"sample index {shown}" if len(indices) == 1 else f"sample indices [{shown}{more}]"
