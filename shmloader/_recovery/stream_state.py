"""What a persistent worker's stream has changed in its dataset, from one epoch to the next.

Every object that the dataset holds as the worker starts has a path, which is the same in a
successor. An object whose content has changed since then is saved, and gets it back in place.
"""

import collections
import contextlib
import hashlib
import io
import mmap
import pickle
from collections.abc import Callable, Iterator
from logging import Logger
from threading import Thread
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from shmloader._attributes import attributes
from shmloader._codec.tensor_parts import as_bytes
from shmloader._dataset.storages import is_mapped_shared
from shmloader._generators import get_state, is_generator, set_state
from shmloader._seeding.walk import class_attributes, walk

# A larger change is a cache. It would cross to the trainer in each epoch.
_MOST_BYTES = 16 << 20
_COLLECTIONS = (dict, list, set, collections.deque, bytearray)


class SavedStream(NamedTuple):
    contents: bytes
    lost: list[str]  # The paths of objects that have changed, or may have, and were not saved.


class StreamState:
    def __init__(self, dataset: Any, collate: Any) -> None:
        self._parts = walk({"dataset": dataset, "collate_fn": collate}, _entered)
        self._paths = {id(part): path for path, part in self._parts.items()}
        self._first = {path: self._measure(part) for path, part in self._parts.items()}

    def save(self) -> SavedStream:
        changed, lost = {}, []
        for path, part in self._parts.items():
            now = self._measure(part)
            if now != self._first[path] and now and now[1] <= _MOST_BYTES and _can_set(part):
                changed[path] = _content(part)
            elif now != self._first[path] or (now is None and _hides_a_position(part)):
                lost.append(path)
        self._dump(changed, (file := io.BytesIO()).write)
        return SavedStream(file.getvalue(), lost)

    def restore(self, saved: SavedStream) -> list[str]:
        """Returns the paths whose state is lost."""
        try:
            contents = _Unpickler(saved.contents, self._parts).load()
            for path, content in contents.items():
                _set_content(self._parts[path], content)
        except Exception as error:
            return [f"the dataset in a way that cannot be repeated ({error!r})"]
        return saved.lost

    def _measure(self, part: Any) -> tuple[bytes, int] | None:
        """The digest and the size of its content's pickle. None if it has none."""
        if self._holds_only_records(part):  # Those need no paths, which is many times as fast.
            with contextlib.suppress(Exception):
                return _digest(lambda write: pickle.dump(_content(part), _file(write), 5))
        with contextlib.suppress(Exception):
            content = _content(part)
            return _digest(lambda write: self._dump(content, write, by_value=content))
        return None

    def _holds_only_records(self, part: Any) -> bool:
        """True of a list or a dict into which the walk has not gone."""
        if type(part) not in (list, dict):
            return False
        return self._paths.keys().isdisjoint(map(id, part if type(part) is list else part.values()))

    def _dump(self, value: Any, write: Callable[[Any], Any], by_value: Any = None) -> None:
        _Pickler(write, self._paths, by_value).dump(value)


def _file(write: Callable[[Any], Any]) -> Any:
    return SimpleNamespace(write=write)


def _digest(dump: Callable[[Callable[[Any], Any]], None]) -> tuple[bytes, int]:
    digest, size = hashlib.sha256(), 0

    def write(data: Any) -> None:
        nonlocal size
        digest.update(view := pickle.PickleBuffer(data).raw())
        size += len(view)

    dump(write)
    return digest.digest(), size


class _Pickler(pickle.Pickler):
    def __init__(self, write: Callable[[Any], Any], paths: dict[int, str], by_value: Any) -> None:
        super().__init__(_file(write), 5)
        self._paths, self._by_value = paths, by_value

    def persistent_id(self, value: Any) -> str | None:
        return None if value is self._by_value else self._paths.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, parts: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._parts = parts

    def persistent_load(self, path: str) -> Any:
        return self._parts[path]


def _entered(value: Any) -> dict[str, Any]:
    if _is_shared(value):
        return {}
    return class_attributes(type(value)) | _own_state(value) | {"__class__": type(value)}


def _own_state(value: Any) -> dict[str, Any]:
    """Its attributes, but for those that its `__getstate__` leaves out, such as a connection."""
    own = attributes(value)
    if getattr(type(value), "__getstate__", None) is not getattr(object, "__getstate__", None):
        with contextlib.suppress(Exception):
            if type(kept := value.__getstate__()) is dict and kept.keys() <= own.keys():
                return {name: own[name] if it is not None else None for name, it in kept.items()}
    return own


def _is_shared(value: Any) -> bool:
    """Whether a successor sees the same memory or file as the dead worker did."""
    if isinstance(value, torch.Tensor):
        return value.is_shared() or (value.layout is torch.strided and is_mapped_shared(value))
    if isinstance(value, np.ndarray):
        return _is_shared(value.base)
    is_mapped = isinstance(value, (mmap.mmap, memoryview))
    return is_mapped or type(value).__module__.startswith(
        ("multiprocessing.", "ctypes", "shmloader")
    )


def _content(part: Any) -> Any:
    if is_generator(part):
        return get_state(part)
    if isinstance(part, (ModuleType, FunctionType, tuple, Logger, Thread)) or _is_shared(part):
        return None
    if isinstance(part, type):
        return {name: it for name, it in class_attributes(part).items() if name in vars(part)}
    if isinstance(part, CellType):
        return [part.cell_contents]
    if isinstance(part, np.ndarray):
        return part.view()  # This has no path, and so goes by value.
    if isinstance(part, torch.Tensor):
        return np.from_dlpack(as_bytes(part.untyped_storage()))
    if isinstance(part, _COLLECTIONS):
        items = dict(part) if isinstance(part, dict) else list(part)
        return items, _own_state(part)
    return (None, _own_state(part)) if _can_set(part) else part


def _can_set(part: Any) -> bool:
    """False for an object whose state is not all in its attributes."""
    if is_generator(part) or isinstance(
        part, (*_COLLECTIONS, type, CellType, np.ndarray, torch.Tensor)
    ):
        return True
    has_attributes = hasattr(part, "__dict__") or hasattr(part, "__slots__")
    return has_attributes and not isinstance(part, io.IOBase)


def _set_content(part: Any, content: Any) -> None:
    if is_generator(part):
        set_state(part, content)
    elif isinstance(part, type):
        for name, value in content.items():
            setattr(part, name, value)
    elif isinstance(part, CellType):
        [part.cell_contents] = content
    elif isinstance(part, np.ndarray):
        part[...] = content
    elif isinstance(part, torch.Tensor):
        as_bytes(part.untyped_storage()).copy_(torch.tensor(content))
    else:
        items, own = content
        if items is not None:
            part.clear()
            if isinstance(part, dict):
                for key, value in items.items():
                    part[key] = value
            else:
                (part.update if isinstance(part, set) else part.extend)(items)
        for name in _own_state(part).keys() - own.keys():
            object.__delattr__(part, name)
        present = _own_state(part)
        for name, value in own.items():
            if name not in present or present[name] is not value:
                object.__setattr__(part, name, value)


def _hides_a_position(part: Any) -> bool:
    """Such as a generator object, or a file that is being read."""
    if isinstance(part, io.IOBase):
        return not part.closed and part.readable()
    return isinstance(part, Iterator)
