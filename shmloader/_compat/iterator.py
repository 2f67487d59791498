"""The private names of torch's multi-process iterator, which torchdata's iterator shares."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shmloader._compat.lookup import need, unsupported
from shmloader._compat.quick_next import (
    InProcessIterator,
    QuickInProcessIterator,
    QuickIterator,
    WorkersIterator,
    next_is_as_mirrored,
)

_BaseIterator = need("torch.utils.data.dataloader", "_BaseDataLoaderIter")
_ITERATOR_NAMES = (
    *("_get_data", "_next_data", "_reset", "_shutdown_workers", "_worker_pids_set"),
    *("_num_workers", "_prefetch_factor", "_persistent_workers", "_timeout", "_next_index"),
    *("_dataset", "_collate_fn", "_worker_init_fn", "_pin_memory", "_base_seed"),
)
# These are set only once the workers have been made.
_LATER_NAMES = ("_data_queue", "_rcvd_idx", "_workers", "_task_info")


def _remove_worker_pids(key: int) -> None:
    need("torch.utils.data._utils", "signal_handling._remove_worker_pids")(key)


def check_iterator_class() -> None:
    """Raise if torch's iterator lacks a name. Once one has our queues, it is too late for stock."""
    members = [member for cls in WorkersIterator.__mro__ for member in vars(cls).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    used = (function.__code__.co_names for function in functions if inspect.isfunction(function))
    known = set(dir(WorkersIterator)).union(*used)
    for name in (*_ITERATOR_NAMES, *_LATER_NAMES):
        if name not in known:
            raise unsupported(f"{WorkersIterator.__name__}.{name}")
    need("torch.utils.data._utils", "signal_handling._remove_worker_pids")


def _constructors_on_stack(depth: int | None) -> Iterator[dict[str, Any]]:
    """The local variables of each `__init__` among this thread's callers, innermost first."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), depth):
        if frame.f_code.co_name == "__init__":
            yield frame.f_locals


class LoaderIterator:
    """A weak reference to one iterator, with a method for each thing that we do to it."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        for name in _ITERATOR_NAMES:
            if not hasattr(iterator, name):
                raise unsupported(f"{type(iterator).__name__}.{name}")
        # torch keeps worker pids by the iterator's id(). An earlier iterator with the same id may
        # have been interrupted before it removed its entry.
        with contextlib.suppress(ValueError):
            _remove_worker_pids(id(iterator))
        self._iterator = weakref.ref(iterator)
        self._loader = weakref.ref(loader)
        self._when_gone: Callable[[], object] = lambda: None
        self._is_torchs = type(iterator) is WorkersIterator
        self.num_workers: int = operator.index(iterator._num_workers)
        self.prefetch_factor: int = operator.index(iterator._prefetch_factor)
        self.persistent: bool = bool(iterator._persistent_workers)
        self.timeout: float = float(iterator._timeout)
        self.in_order: bool = getattr(iterator, "_in_order", True)
        self.pins: bool = getattr(iterator, "_pin_memory", False)

    @classmethod
    def under_construction(cls) -> LoaderIterator | None:
        """Find the iterator whose `__init__` is calling us. A context is never told of it."""
        for names in _constructors_on_stack(depth=9):
            if isinstance(names.get("self"), _BaseIterator) and names.get("loader") is not None:
                return cls(names["self"], names["loader"])
        return None

    def is_being_constructed_here(self) -> bool:
        """Whether the iterator's `__init__` is among this thread's callers."""
        iterator = self._iterator()
        callers = _constructors_on_stack(depth=None)
        return iterator is not None and any(names.get("self") is iterator for names in callers)

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def dataset(self) -> Any:
        return vars(self._iterator())["_dataset"]

    @property
    def users_objects(self) -> dict[str, Any]:
        """What a worker that does not fork must be sent, under DataLoader's names."""
        state = vars(self._iterator())
        return {name: state[f"_{name}"] for name in ("dataset", "collate_fn", "worker_init_fn")}

    def construct_again(self, loader: Any) -> None:
        """In a forked child, give a persistent iterator workers of its own."""
        iterator: Any = self._iterator()
        # A later epoch of persistent workers draws no seed, so the sampler's draws must not move.
        seeds = torch.Generator().manual_seed(iterator._base_seed)
        self._when_gone()
        vars(iterator).clear()
        if type(iterator) is QuickIterator:
            iterator.__class__ = WorkersIterator
        usual, vars(loader)["generator"] = loader.generator, seeds
        try:
            type(iterator).__init__(iterator, loader)
        finally:
            vars(loader)["generator"] = usual

    def replace_worker(self, worker: int, process: object) -> None:
        vars(self._iterator())["_workers"][worker] = process

    def last_delivered(self) -> int | None:
        """The task whose batch `next_batch` has just returned. None if batches are not in order."""
        state = vars(self._iterator())
        return state["_rcvd_idx"] - 1 if self.in_order else None

    def intercept(
        self, next_batch: Callable[[], Any], wait: Callable[[], Any], reset: Callable[..., None]
    ) -> None:
        """Replace this one iterator's step, its wait for a result, and its start of an epoch."""
        iterator: Any = self._iterator()
        iterator._next_data, iterator._get_data, iterator._reset = next_batch, wait, reset
        if self._is_torchs and next_is_as_mirrored():
            iterator.__class__ = QuickIterator

    def intercept_sampler(self, around: Callable[[Callable[[], Any]], Any]) -> None:
        """`around(step)` takes the place of each step of the sampler."""
        iterator: Any = self._iterator()
        step = functools.partial(type(iterator)._next_index, weakref.proxy(iterator))
        vars(iterator).setdefault("_next_index", functools.partial(around, step))

    def when_gone(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, when the iterator is collected or `end` is called."""
        self._when_gone = finalizer = weakref.finalize(self._iterator(), callback)
        finalizer.atexit = False

    def end(self) -> None:
        """Do what collecting the iterator would do, while something still refers to it."""
        iterator: Any = self._iterator()
        # If its construction was interrupted, the iterator lacks attributes that shutdown uses.
        with contextlib.suppress(AttributeError):
            iterator._shutdown_workers()
        self._when_gone()
        # These attributes hold batches: those that came before their turn, the pin thread's, and
        # any that the functions given to `intercept` have taken.
        for name in ("_task_info", "_data_queue", "_get_data", "_reset"):
            vars(iterator).pop(name, None)

    def next_batch(self) -> Any:
        iterator: Any = self._iterator()
        return type(iterator)._next_data(iterator)

    def reset(self, *args: Any, **kwargs: Any) -> None:
        iterator: Any = self._iterator()
        type(iterator)._reset(iterator, *args, **kwargs)

    def results(self) -> Any:
        """The queue that the iterator reads: ours, or else the pin thread's."""
        iterator: Any = self._iterator()
        return iterator._data_queue

    def turn_pinning_off(self) -> None:
        """Call this before the iterator has started its workers."""
        self.pins = vars(self._iterator())["_pin_memory"] = False

    def pin_thread_died(self) -> bool:
        thread = getattr(self._iterator(), "_pin_memory_thread", None)
        return thread is not None and not thread.is_alive()

    def mute_sigchld(self) -> None:
        """Stop torch's SIGCHLD handler from raising, at any line at all, for these workers."""
        iterator: Any = self._iterator()
        if iterator._worker_pids_set:
            iterator._worker_pids_set = False
            _remove_worker_pids(id(iterator))

    @property
    def is_torchs(self) -> bool:
        return self._is_torchs

    def retire(self) -> None:
        """Have a persistent loader start new workers for its next epoch."""
        # torchdata's loader keeps its iterator, or state_dict() would lose its place in the epoch.
        if self._is_torchs and self.is_kept_by_loader():
            forget_iterator(self._loader())

    def is_kept_by_loader(self) -> bool:
        """Whether the loader will use these workers for its next epoch."""
        kept = getattr(self._loader(), "_iterator", None)
        return self.persistent and kept is not None and kept is self._iterator()


def forget_iterator(loader: Any) -> None:
    """Make a persistent loader let go of its workers."""
    loader._iterator = None


def allow_any_worker_count(loader: Any) -> None:
    """Silence torch's warning about more workers than cores. `bool` is a no-op that pickles."""
    vars(loader)["check_worker_number_rationality"] = bool


def intercept_in_process(iterator: Any, wrap: Callable[..., tuple[Any, Any, Any]]) -> None:
    """If this is torch's iterator for no workers, replace its fetcher, its step and its sampler's.

    `wrap` takes the three and returns the three. None of them keeps the iterator alive.
    """
    state, cls = getattr(iterator, "__dict__", {}), type(iterator)
    if cls is InProcessIterator and "_dataset_fetcher" in state:
        weak = weakref.proxy(iterator)
        steps = (functools.partial(method, weak) for method in (cls._next_data, cls._next_index))
        names = "_dataset_fetcher", "_next_data", "_next_index"
        state.update(zip(names, wrap(state["_dataset_fetcher"], *steps), strict=True))
        if next_is_as_mirrored(cls):
            iterator.__class__ = QuickInProcessIterator  # That saves more than the timing costs.


def persistent_iterator_is_intercepted(loader: Any) -> bool | None:
    """For a loader whose workers are already running, whether they run on the ring."""
    iterator = getattr(loader, "_iterator", None)
    if not getattr(loader, "persistent_workers", False) or not isinstance(iterator, _BaseIterator):
        return None
    return "_get_data" in vars(iterator)


def before_workers_start(prepare: Callable[[Any], Callable[[], None]]) -> Callable[[], None]:
    """Call `prepare(loader)` before each iterator is made, and call its result afterwards.

    Returns a function that removes this hook.
    """
    original = WorkersIterator.__init__

    @functools.wraps(original)
    def init(iterator: Any, source: Any, *args: Any, **kwargs: Any) -> None:
        finish = prepare(source)
        try:
            original(iterator, source, *args, **kwargs)
        finally:
            finish()

    WorkersIterator.__init__ = init
    return lambda: setattr(WorkersIterator, "__init__", original)
