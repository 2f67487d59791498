"""make_loader."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypedDict, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from typing_extensions import Unpack

from shmloader._api.context import RingContext
from shmloader._api.fallback import must_use_stock
from shmloader._api.ring_loader import IGNORES_INSTALL, RingLoader
from shmloader._api.seeded_loader import SeededLoader
from shmloader._errors import warn
from shmloader._options import Options
from shmloader._stats.host import Host, first_count

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = [name for name in vars(Options()) if name != "start_method"]
# The places of num_workers and multiprocessing_context among the arguments after the dataset.
_WORKERS_AT, _CONTEXT_AT = 4, 10


class _NotInEveryTorch(TypedDict, total=False):
    """The further arguments that a type checker allows. At run time, any name is passed on."""

    pin_memory_device: str
    in_order: bool


def _make_loader(dataset: Any, *args: Any, transport: str = "ring", **kwargs: Any) -> Any:
    if transport not in ("ring", "stock"):
        raise ValueError(f"transport must be 'ring' or 'stock', but got {transport!r}")
    chosen = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    for name in ("ring_bytes", "seed"):
        if chosen.get(name, 0) is None:
            del chosen[name]  # None leaves it to a RingContext that was given.
    ring = RingContext(**chosen)  # With either transport, a bad setting fails here.

    workers = args[_WORKERS_AT] if len(args) > _WORKERS_AT else kwargs.get("num_workers")
    if is_auto := isinstance(workers, str):
        count = _first_count(str(workers), dataset)
        if len(args) > _WORKERS_AT:
            args = (*args[:_WORKERS_AT], count, *args[_WORKERS_AT + 1 :])
        else:
            kwargs["num_workers"] = count

    given = args[_CONTEXT_AT] if len(args) > _CONTEXT_AT else kwargs.get("multiprocessing_context")
    options = replace(
        given._options if isinstance(given, RingContext) else ring._options,
        **{name: getattr(ring._options, name) for name in chosen},
    )
    if options.seed is not None:
        loader: Any = SeededLoader(dataset, *args, seed=options.seed, **kwargs)
    elif transport == "ring" or options.device:
        loader = RingLoader(dataset, *args, **kwargs)
    else:
        loader = DataLoader(dataset, *args, **kwargs)
    if ring._options.max_bad_samples:
        if isinstance(dataset, IterableDataset):
            raise ValueError("max_bad_samples needs a map-style dataset: a stream has no indices")
        if transport == "stock" or not loader.num_workers:
            warn("max_bad_samples has no effect while a loader has no workers on the ring.")
    if transport == "stock":
        return _on_stock(loader, options)
    if given is not None:
        own = loader._shmloader_keep_ring  # It is the given one, or has the given start method.
        is_as_given = not (chosen or is_auto or own._chooses_workers or own._progress)
        method = own.get_start_method() if own is given else own._options.start_method
        ring = (
            own
            if is_as_given
            else RingContext(**vars(replace(own._options, start_method=method, **chosen)))
        )
    must_use_stock(ring._options)  # For its warning or its error, which should come now.
    if is_auto:
        ring._chooses_workers = True
    loader._keep(ring)
    return loader


def _on_stock(loader: Any, options: Options) -> Any:
    given = loader.multiprocessing_context
    if isinstance(loader, RingLoader):
        loader._keep_stock_with(options, given)
        return loader
    vars(loader)[IGNORES_INSTALL] = True
    if isinstance(given, RingContext):
        loader.multiprocessing_context = given.get_context()
    return loader


def _first_count(asked: str, dataset: Any) -> int:
    if asked.strip().lower() != "auto":
        raise ValueError(f"num_workers must be a whole number or 'auto', but got {asked!r}")
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "num_workers='auto' needs a map-style dataset. What an IterableDataset yields, and in "
            "which order, depends on the number of workers, so give that number yourself."
        )
    return first_count(Host.now())


def _signature_of_make_loader(declaration: F) -> F:
    """Give `_make_loader` a signature for people and tools, while it sees only what was passed.

    It can then tell a given setting from a default, and DataLoader gets exactly the caller's call.
    """
    return cast(F, functools.wraps(declaration)(_make_loader))


@_signature_of_make_loader
def make_loader(
    dataset: Dataset[T],
    batch_size: int | None = 1,
    shuffle: bool | None = None,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Iterable[Any] | None = None,
    num_workers: int | Literal["auto"] = 0,
    collate_fn: Callable[[Any], Any] | None = None,
    pin_memory: bool = False,
    drop_last: bool = False,
    timeout: float = 0,
    worker_init_fn: Callable[[int], Any] | None = None,
    multiprocessing_context: str | BaseContext | None = None,
    generator: torch.Generator | None = None,
    *,
    prefetch_factor: int | None = None,
    persistent_workers: bool = False,
    transport: Literal["ring", "stock"] = "ring",
    ring_bytes: int | str | None = None,
    stall_warning: float | None = Options.stall_warning,
    max_restarts: int = 0,
    max_bad_samples: int = 0,
    sample_timeout: float | None = None,
    device: torch.device | str | int | None = None,
    seed: int | None = None,
    **more: Unpack[_NotInEveryTorch],
) -> DataLoader[T]:
    """A `RingLoader`: a DataLoader whose workers send their batches through the ring.

    Takes every argument of DataLoader. Its `multiprocessing_context` picks the start method.
    `transport` is "ring", or "stock" for a plain DataLoader. The arguments after it are
    as for `RingContext`. `num_workers="auto"` picks a count, and adjusts it between epochs. Random
    draws in the workers depend on that count, unless there is a `seed`. With one, you get a
    `SeededLoader`.
    """
    raise NotImplementedError  # Never runs: `_make_loader` is the body.
