"""The private names of torch's multi-process iterator, which torchdata's iterator shares."""

import contextlib
import operator
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from shmloader._compat.driven import IteratorRef, constructors_on_stack
from shmloader._compat.lookup import need, unsupported
from shmloader._compat.worker_loop import loads_many_at_once

WorkersIterator = need("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter")
InProcessIterator = need("torch.utils.data.dataloader", "_SingleProcessDataLoaderIter")
_ITERABLE = need("torch.utils.data", "dataloader._DatasetKind.Iterable")
# An iterator has the first as it makes its workers, and the others once its first epoch has begun.
EARLY_NAMES = (
    *("_get_data", "_next_data", "_reset", "_shutdown_workers", "_worker_pids_set", "_next_index"),
    *("_num_workers", "_prefetch_factor", "_persistent_workers", "_timeout", "_pin_memory"),
    *("_dataset", "_dataset_kind", "_collate_fn", "_worker_init_fn", "_base_seed"),
)
LATER_NAMES = ("_data_queue", "_rcvd_idx", "_workers", "_task_info")


def remove_worker_pids(key: int) -> None:
    need("torch.utils.data._utils", "signal_handling._remove_worker_pids")(key)


def check_names(iterator: object, names: tuple[str, ...]) -> None:
    for name in names:
        if not hasattr(iterator, name):
            raise unsupported(f"{type(iterator).__name__}.{name}")


@dataclass(frozen=True)
class LoaderArguments:
    """Those of a loader's settings that decide how an iterator runs."""

    workers: int
    prefetch: int = 0
    persistent: bool = False
    is_stream: bool = False
    in_order: bool = True
    pins: bool = False
    samples_in_a_task: int = 1  # That workers could share. It is 1 if we do not know.
    could_take_a_seed: bool = True  # And would then share its work.
    shares_work: bool = False  # Whether any free worker takes the next task.


class LoaderIterator(IteratorRef):
    """Has a method for each thing that we do to an iterator with workers."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        check_names(iterator, EARLY_NAMES)
        super().__init__(iterator)
        # torch keeps worker pids by the iterator's id(). An earlier iterator with the same id may
        # have been interrupted before it removed its entry.
        with contextlib.suppress(ValueError):
            remove_worker_pids(id(iterator))
        self._loader = weakref.ref(loader)
        self.is_torchs = type(iterator) is WorkersIterator
        self.timeout: float = iterator._timeout
        self.persistent = bool(iterator._persistent_workers)

    def arguments(self) -> LoaderArguments:
        iterator: Any = self._iterator()
        return LoaderArguments(
            operator.index(iterator._num_workers),
            operator.index(iterator._prefetch_factor),
            self.persistent,
            iterator._dataset_kind == _ITERABLE,
            getattr(iterator, "_in_order", True),
            iterator._pin_memory,
            self._samples_in_a_task(),
        )

    def _samples_in_a_task(self) -> int:
        size = getattr(getattr(self.loader, "batch_sampler", None), "batch_size", None)
        return size if type(size) is int and not loads_many_at_once(self.dataset) else 1

    def is_being_constructed_here(self) -> bool:
        """Whether the iterator's `__init__` is among this thread's callers."""
        iterator = self._iterator()
        callers = constructors_on_stack(depth=None)
        return iterator is not None and any(names.get("self") is iterator for names in callers)

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def dataset(self) -> Any:
        return vars(self._iterator())["_dataset"]

    def users_objects(self) -> dict[str, Any]:
        """What a worker that does not fork must be sent, under DataLoader's names."""
        state = vars(self._iterator())
        return {name: state[f"_{name}"] for name in ("dataset", "collate_fn", "worker_init_fn")}

    def set_worker_count(self, count: int) -> None:
        """Call this before the iterator has made its workers."""
        vars(self._iterator())["_num_workers"] = count

    def construct_again(self) -> None:
        """Give a persistent iterator new workers, and with them a new driver."""
        iterator: Any = self._iterator()
        loader = self.loader
        # A later epoch of persistent workers draws no seed, so the sampler's draws must not move.
        seeds = torch.Generator().manual_seed(iterator._base_seed)
        self.end()
        # If the construction is interrupted, the loader must not keep half an iterator.
        forget_iterator(loader)
        vars(iterator).clear()
        iterator.__class__ = self._class
        usual, vars(loader)["generator"] = loader.generator, seeds
        try:
            self._class.__init__(iterator, loader)
        finally:
            vars(loader)["generator"] = usual
        loader._iterator = iterator

    def replace_worker(self, worker: int, process: object) -> None:
        vars(self._iterator())["_workers"][worker] = process

    def end(self) -> None:
        """Do what collecting the iterator would do, while something still refers to it."""
        iterator: Any = self._iterator()
        # If its construction was interrupted, the iterator lacks attributes that shutdown uses.
        with contextlib.suppress(AttributeError):
            iterator._shutdown_workers()
        self._when_gone()
        # These hold batches: those that came before their turn, and the pin thread's.
        for name in ("_task_info", "_data_queue"):
            vars(iterator).pop(name, None)

    def results(self) -> Any:
        """The queue that the iterator reads: ours, or else the pin thread's."""
        iterator: Any = self._iterator()
        return iterator._data_queue

    def pin_thread_died(self) -> bool:
        thread = getattr(self._iterator(), "_pin_memory_thread", None)
        return thread is not None and not thread.is_alive()

    def mute_sigchld(self) -> None:
        """Stop torch's SIGCHLD handler from raising, at any line at all, for these workers."""
        iterator: Any = self._iterator()
        if iterator._worker_pids_set:
            iterator._worker_pids_set = False
            remove_worker_pids(id(iterator))

    def retire(self) -> None:
        """Have a persistent loader start new workers for its next epoch."""
        # torchdata's loader keeps its iterator, or state_dict() would lose its place in the epoch.
        if self.is_torchs and self.is_kept_by_loader():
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


def fetcher_of(iterator: Any) -> Any:
    """None unless this is torch's iterator for no workers."""
    return vars(iterator).get("_dataset_fetcher") if type(iterator) is InProcessIterator else None


def kept_iterator(loader: Any) -> Any:
    """The iterator whose workers a persistent loader will use again, or None."""
    return getattr(loader, "_iterator", None) if getattr(loader, "persistent_workers", 0) else None
