"""SharedCache: the callable, and the ways in which it reaches another process."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, SupportsIndex, TypeVar, final

from shmloader._compat import mp
from shmloader._errors import SerializationError
from shmloader._shared.cache import results
from shmloader._shared.cache.draws import global_states
from shmloader._shared.cache.keys import key_of
from shmloader._shared.cache.store import MISSING, NoStore, Store, create_store
from shmloader._shared.ranks import one_for_each_host
from shmloader._sizes import format_size, parse_size

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

P = ParamSpec("P")
R = TypeVar("R")


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    items: int
    bytes: int

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # A checkpoint must not name this class.


@final
class SharedCache(Generic[P, R]):
    """Stands in for `function`, and keeps its results in memory that all workers share.

    The arguments may be ints, strings, paths and tuples of those, and the result must depend on
    nothing else. Each call returns a new object. The cache fills until `max_bytes`, such as "8GiB",
    or until memory would run short. A call that draws from a global random generator is not stored.

    With `group`, every rank of that process group must make the call, and the ranks on one host
    then share one cache.
    """

    __module__ = "shmloader"

    def __init__(
        self,
        function: Callable[P, R],
        max_bytes: SupportsIndex | float | str,
        *,
        group: ProcessGroup | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, but got {reprlib.repr(function)}")
        self._function, self._max_bytes = function, parse_size(max_bytes, "max_bytes")
        name = f"the SharedCache of {_name_of(function)}"
        self._store: Store | NoStore = one_for_each_host(
            group, name, lambda: create_store(self._max_bytes, name)
        )
        self._store.watch()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        key = key_of(args, kwargs)
        result: R = self._store.get(key)
        if result is not MISSING:
            return result
        before = global_states()
        parts = self._pack(self._function(*args, **kwargs), key)
        has_drawn = global_states() != before
        # The caller gets a copy now as later, and a result that cannot be loaded is not stored.
        result = results.unpack_parts(parts)
        if has_drawn:
            self._store.note_random_draw()
        else:
            self._store.add(key, parts)
        return result

    def _pack(self, result: object, key: str) -> list[memoryview]:
        try:
            return results.pack(result)
        except OSError:
            raise  # Pillow decodes a file only now, and the program may catch this for a bad one.
        except Exception as error:
            raise SerializationError(
                f"cannot put the result of {_name_of(self._function)} for {key} in a SharedCache: "
                f"{type(error).__name__}: {error}"
            ) from error

    def cache_info(self) -> CacheInfo:
        """The `hits`, `misses`, `items` and `bytes` of all the processes that share the cache."""
        return CacheInfo(*self._store.counts())

    def __repr__(self) -> str:
        return f"<SharedCache of {_name_of(self._function)}, up to {format_size(self._max_bytes)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Checkpoints hold this, and every later release must load it.
        return SharedCache, (self._function_to_pickle(), self._max_bytes)

    def _function_to_pickle(self) -> Any:
        """pickle finds a method again by its name, under which its object may now hold us."""
        function = self._function
        if not isinstance(function, MethodType):
            return function
        is_hidden = getattr(function.__self__, function.__name__, None) is self
        return functools.partial(function.__func__, function.__self__) if is_hidden else function


def _name_of(function: object) -> str:
    """The same in every rank. A repr may hold an address, or a whole dataset."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _blank() -> SharedCache[..., Any]:
    return SharedCache.__new__(SharedCache)


def _reduce_for_a_process(cache: SharedCache[..., Any]) -> tuple[Any, ...]:
    if not mp.is_starting_a_process():
        return cache.__reduce__()
    return _blank, (), vars(cache) | {"_function": cache._function_to_pickle()}


mp.REDUCERS[SharedCache] = _reduce_for_a_process
