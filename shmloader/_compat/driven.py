"""Hands one of torch's iterators to a driver. This must import even where the ring cannot work.

The iterator's class becomes a subclass in which four methods call the driver, and the driver calls
torch's own methods through an `IteratorRef`. torch's classes are not changed.
"""

import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import dataloader

from shmloader._compat import quick_next

_DRIVER = "_shmloader_driver"


class IteratorRef:
    """A weak reference, so that dropping an iterator ends its workers at once."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)
        self._class: Any = type(iterator)
        self._when_gone: Callable[[], object] = lambda: None

    def hand_to(self, driver: "PlainDriver") -> None:
        """The iterator then owns the driver."""
        iterator: Any = self._iterator()
        vars(iterator)[_DRIVER] = driver
        iterator.__class__ = _driven(self._class, quick_next.suits(iterator))

    def when_gone(self, callback: Callable[..., None], *args: object) -> None:
        """Call `callback` once, at the end. `args` must not lead to the user's objects."""
        self._when_gone = finalizer = weakref.finalize(self._iterator(), callback, *args)
        finalizer.atexit = False

    def next_batch(self) -> Any:
        return self._class._next_data(self._iterator())

    def next_result(self) -> Any:
        return _first_to_wait(self._class)._get_data(self._iterator())

    def next_indices(self) -> Any:
        return self._class._next_index(self._iterator())

    def reset(self, *args: Any, **kwargs: Any) -> None:
        self._class._reset(self._iterator(), *args, **kwargs)

    def start_again(self, loader: Any) -> Any:
        """Begin the epoch anew, and return its first batch. That may take a new driver."""
        iterator: Any = self._iterator()
        iterator._reset(loader)
        return iterator._next_data()

    def turn_pinning_off(self) -> None:
        """Call this before the iterator has started its workers."""
        vars(self._iterator())["_pin_memory"] = False

    def is_stream(self) -> bool:
        return bool(vars(self._iterator())["_dataset_kind"] == dataloader._DatasetKind.Iterable)

    def last_in_order(self) -> int:
        """The task whose batch `next_batch` has just returned, if batches come in order."""
        iterator: Any = self._iterator()
        return iterator._rcvd_idx - 1  # type: ignore[no-any-return]

    def wrap_fetcher(self, wrap: Callable[[Any], Any]) -> None:
        """For an iterator with no workers."""
        state = vars(self._iterator())
        state["_dataset_fetcher"] = wrap(state["_dataset_fetcher"])

    def wrap_worker_init(self, wrapper: Callable[[Any, int], None]) -> None:
        """Workers will call `wrapper(worker_init_fn, worker)`. Call this before they are made."""
        state = vars(self._iterator())
        state["_worker_init_fn"] = functools.partial(wrapper, state["_worker_init_fn"])


class HasOwnOrder:
    """For a loader whose iterators are to get `_order()` in place of its sampler."""

    _order: Callable[[], Any]

    @property
    def _index_sampler(self) -> Any:
        return self._order()


class PlainDriver:
    """Does what the iterator would have done. A subclass does more."""

    def __init__(self, iterator: IteratorRef) -> None:
        self._plain = iterator

    def next(self) -> Any:
        return self._plain.next_batch()

    def next_result(self) -> Any:
        return self._plain.next_result()

    def next_indices(self) -> Any:
        return self._plain.next_indices()

    def begin_epoch(self, *args: Any, **kwargs: Any) -> None:
        self._plain.reset(*args, **kwargs)


@functools.cache
def _first_to_wait(cls: type) -> Any:
    """The class whose `_get_data` the driver replaces. A subclass's own one still runs."""
    return next((it for it in cls.__mro__[::-1] if "_get_data" in vars(it)), cls)


@functools.cache
def _driven(base: type, is_quick: bool) -> type:
    class Waiting(_first_to_wait(base)):  # type: ignore[misc]
        def _get_data(self) -> Any:
            return self._shmloader_driver.next_result()

    bases: Any = (Waiting,) if _first_to_wait(base) is base else (base, Waiting)

    class Driven(*bases):  # type: ignore[misc]
        def _next_data(self) -> Any:
            return self._shmloader_driver.next()

        def _next_index(self) -> Any:
            return self._shmloader_driver.next_indices()

        def _reset(self, *args: Any, **kwargs: Any) -> None:
            self._shmloader_driver.begin_epoch(*args, **kwargs)

    if is_quick:
        Driven.__next__ = quick_next.quick_next(base)
    # torch names the profiler's label after the class.
    Driven.__name__ = Driven.__qualname__ = base.__name__
    return Driven


def driver_of(iterator: object) -> PlainDriver | None:
    driver: PlainDriver | None = getattr(iterator, "__dict__", {}).get(_DRIVER)
    return driver


def constructors_on_stack(depth: int | None) -> Iterator[dict[str, Any]]:
    """The local variables of each `__init__` among this thread's callers, innermost first."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), depth):
        if frame.f_code.co_name == "__init__":
            yield frame.f_locals


def under_construction() -> tuple[Any, Any] | None:
    """The iterator whose `__init__` is calling us, and its loader. A context is told of neither."""
    base = getattr(dataloader, "_BaseDataLoaderIter", ())
    for names in constructors_on_stack(depth=9):
        if isinstance(names.get("self"), base) and names.get("loader") is not None:
            return names["self"], names["loader"]
    return None
