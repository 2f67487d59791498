"""The private names that torch's worker loop uses. Only a worker may change them."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import Subset

from shmloader._compat.lookup import IS_TESTED_TORCH, is_original, need
from shmloader._compat.messages import loop_arguments

_UTILS = "torch.utils.data._utils"
_worker = need(_UTILS, "worker")
_fetch = need(_UTILS, "fetch")
_signal_handling = need(_UTILS, "signal_handling")
_set_signal_handlers = need(_UTILS, "signal_handling._set_worker_signal_handlers")
_ManagerWatchdog = need(_UTILS, "worker.ManagerWatchdog")
_dataloader = need("torch.utils.data", "dataloader")
_DatasetKind = need("torch.utils.data", "dataloader._DatasetKind")
_dataset = need("torch.utils.data", "dataset")
_MapFetcher = need(_UTILS, "fetch._MapDatasetFetcher")
_StreamFetcher = need(_UTILS, "fetch._IterableDatasetFetcher")


def wrap_signal_setup(wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Have the worker loop install its signal handlers through `wrapper`."""
    _signal_handling._set_worker_signal_handlers = lambda: wrapper(_set_signal_handlers)


def ignore_parent_changes() -> None:
    """Keep the worker loop running when its parent exits. That parent may be a forkserver."""
    _ManagerWatchdog.is_alive = lambda self: True


def forget_dataset() -> None:
    """Drop the reference that `get_worker_info` keeps."""
    _worker._worker_info = None


def loop_only_sends(worker_loop: object) -> bool:
    """Whether the loop does nothing with a fetched batch but put it on the queue."""
    return IS_TESTED_TORCH and is_original(worker_loop, _worker, "_worker_loop")


def _fetches_as_we_do() -> bool:
    """Whether torch's fetcher only passes the samples to the collate function."""

    class ManyAtOnce:
        __getitems__ = staticmethod(tuple)

    cases = [("ab", True, [1, 0], ["b", "a"]), ("ab", False, 1, "b"), (ManyAtOnce, True, [1], (1,))]
    return all(
        _MapFetcher(dataset, batched, lambda it: {"of": it}, False).fetch(task) == {"of": samples}
        for dataset, batched, task, samples in cases
    )


_FETCHES_AS_WE_DO = is_original(_MapFetcher.fetch, _fetch, "fetch") and _fetches_as_we_do()


def fetch_that_only_returns(cls: type) -> object:
    """The `fetch` of a fetcher class, if it is torch's and does nothing that ours does not."""
    fetch: Any = vars(cls).get("fetch")
    if not is_original(fetch, _fetch, "fetch"):
        return None
    return fetch if reads_a_stream(cls) or _FETCHES_AS_WE_DO else None


def is_torchs_fetcher(fetcher: object) -> bool:
    return isinstance(fetcher, (_MapFetcher, _StreamFetcher))


def reads_a_stream(fetcher_class: type) -> bool:
    return issubclass(fetcher_class, _StreamFetcher)


def loads_many_at_once(dataset: Any) -> bool:
    """Whether a batch has to go through `__getitems__`. A Subset's own would only loop."""
    while type(dataset) is Subset and _is_plain_subset(dataset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _is_plain_subset(subset: Any) -> bool:
    methods = {name: getattr(subset, name) for name in ("__getitem__", "__getitems__")}
    functions = {name: getattr(method, "__func__", None) for name, method in methods.items()}
    return all(is_original(function, _dataset, name) for name, function in functions.items())


class _LoopsKind(int):
    """The worker loop gets its dataset's kind as one of these, which marks the fetchers it makes.

    A dataset may run a DataLoader of its own in the worker, and that loader's fetcher is not ours.
    """


def mark_its_fetchers(
    loop: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with which the loop's own fetchers reach `on_new_fetcher`."""
    if not (given := loop_arguments(loop, args, kwargs)):
        return args, kwargs
    kind = _LoopsKind(given["dataset_kind"])
    if "dataset_kind" in kwargs:
        return args, kwargs | {"dataset_kind": kind}
    place = list(given).index("dataset_kind")
    return [*args[:place], kind, *args[place + 1 :]], kwargs


def on_new_fetcher(adopt: Callable[[Any, bool], None]) -> None:
    """Call `adopt(fetcher, is_ours_alone)` for each fetcher that the worker loop makes.

    A fetcher is not ours alone if other code has hooked the creation too, and so may wrap it.
    """
    original = _DatasetKind.create_fetcher
    is_torchs = is_original(original, _dataloader, "create_fetcher")

    def create_fetcher(kind: int, *args: Any, **kwargs: Any) -> Any:
        fetcher = original(kind, *args, **kwargs)
        if type(kind) is _LoopsKind:
            adopt(fetcher, is_torchs and _DatasetKind.create_fetcher is create_fetcher)
        return fetcher

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)


def wrap_fetchers(dataset: Any, wrap: Callable[[Any], Any]) -> None:
    """In a stock worker, have the loop use `wrap(fetcher)` for each fetcher of `dataset`."""
    original = _DatasetKind.create_fetcher

    def create_fetcher(*args: Any, **kwargs: Any) -> Any:
        fetcher = original(*args, **kwargs)
        return wrap(fetcher) if fetcher.dataset is dataset else fetcher

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)
