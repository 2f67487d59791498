"""SeededLoader: an order that comes from the seed, and a state from which to resume."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from shmloader._api.context import RingContext
from shmloader._api.ring_loader import RingLoader, start_method_of
from shmloader._compat.driven import HasOwnOrder
from shmloader._errors import ShmLoaderError
from shmloader._loader.loader_state import LoaderState
from shmloader._options import whole_seed
from shmloader._seeding.keys import number_for
from shmloader._seeding.order import Order
from shmloader._seeding.progress import Place, Progress
from shmloader._seeding.state import place_of, state_of

T = TypeVar("T", covariant=True)

_PLACE = "_shmloader_place"


def _signature_with_seed(init: Any) -> Any:
    """Lightning rebuilds a loader by its signature."""
    usual = inspect.signature(DataLoader.__init__)
    seed = inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY)
    init.__signature__ = usual.replace(parameters=[*usual.parameters.values(), seed])
    return init


class SeededLoader(HasOwnOrder, RingLoader[T]):
    """What `make_loader` returns with `seed=`. It takes DataLoader's arguments, and `seed`.

    Its batches do not depend on the number of workers, and it can resume at any batch.
    """

    __module__ = "shmloader"

    @_signature_with_seed
    def __init__(self, *args: Any, seed: int, **kwargs: Any) -> None:
        self.seed = whole_seed(seed)
        self._shmloader_chooses_prefetch = kwargs.get("prefetch_factor") is None
        super().__init__(*args, **kwargs)
        if isinstance(self.dataset, IterableDataset):
            raise ValueError(
                "seed needs a map-style dataset, as the samples of an IterableDataset have no "
                "indices. To repeat a stream, fix num_workers and give generator=torch.Generator()"
                ".manual_seed(0). To resume one, use torchdata's StatefulDataLoader."
            )
        if not getattr(self, "in_order", True):
            raise ValueError("seed fixes the order of the batches, so leave in_order=False out")
        self._order().epoch.listen()

    def _keep(self, context: RingContext) -> None:
        # A context that already has a loader comes from a framework, which is copying that loader.
        if not context._progress or context._options.seed != self.seed:
            given, context = context, RingContext()
            vars(context).update(vars(given), _counters=context._counters)
            context._options = replace(given._options, seed=self.seed)
            context._progress = self._progress
            context._chooses_prefetch = self._shmloader_chooses_prefetch
        super()._keep(context)

    @property
    def _progress(self) -> Progress:
        return LoaderState.of(self).progress

    def _order(self) -> Order:
        return Order(self, self.seed)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop has taken, as plain JSON values."""
        if self._progress.is_bypassed:
            raise ShmLoaderError(
                "this loader has no state, as a framework iterates a copy of it. Under Lightning, "
                "the copy's state is in the checkpoint. Accelerate's copy has none."
            )
        return state_of(self._progress.place, self._order(), self.dataset)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iterator go on from that place. Raises ValueError if it does not fit."""
        order = self._order()
        self._progress.restore(place_of(state_dict, order, self.dataset))
        order.epoch.mark_untold()

    def __iter__(self) -> Any:
        return _Resuming(self) if self._progress.is_restored else self._iterate()

    def _iterate(self) -> Any:
        self._follow_changes()
        # torch draws the workers' base seed from this, or else from the trainer's generator.
        state, usual = vars(self), self.generator
        base_seed = number_for(f"{self.seed}/{self._progress.place.epoch}/workers") % 2**32
        try:
            state["generator"] = torch.Generator().manual_seed(base_seed)
            return super().__iter__()
        finally:
            state["generator"] = usual

    def _follow_changes(self) -> None:
        """The program may have set another context or another seed."""
        own = self._shmloader_keep_ring
        context = self.multiprocessing_context if self.num_workers else own
        if not isinstance(context, RingContext):
            options = replace(own._options, start_method=start_method_of(context))
            context = RingContext(**vars(options))
        if context is not own or own._options.seed != self.seed:
            self._keep(context)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on where the original would."""
        progress = self._progress
        return vars(self) | {_PLACE: (progress.place._asdict(), progress.is_restored)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        place, is_restored = vars(self).pop(_PLACE)
        progress = LoaderState.renew(self).progress
        progress.place, progress.is_restored = Place(**place), is_restored
        context = self._shmloader_keep_ring
        context._progress = context._progress or progress


class _Resuming:
    """Starts at the first `next()`, as Lightning calls `iter()` before `set_epoch`."""

    def __init__(self, loader: SeededLoader[Any]) -> None:
        self._loader = loader
        self._iterator: Any = None

    def __iter__(self) -> "_Resuming":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def __next__(self) -> Any:
        if self._iterator is None:
            loader = self._loader
            if loader._progress.is_restored:
                loader._progress.resumed_place(loader._order())  # Any error comes before a worker.
            self._iterator = loader._iterate()
        return next(self._iterator)
