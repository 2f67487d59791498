"""`device=` and `seed=` for an iterator off the ring. This imports where the ring cannot work."""

import weakref
from typing import Any

from shmloader._compat.driven import IteratorRef, PlainDriver
from shmloader._device.mover import Mover
from shmloader._loader.seeding import begin_seeded_epoch, seed_for
from shmloader._options import Options
from shmloader._seeding.fetcher import KeyedTask, TrainersFetcher, start_stock_worker
from shmloader._seeding.progress import Epoch


class OffRingDriver(PlainDriver):
    """Make it before the iterator has started any workers."""

    def __init__(self, iterator: Any, loader: Any, options: Options) -> None:
        super().__init__(reference := IteratorRef(iterator))
        self._loader, self._has_workers = weakref.ref(loader), loader.num_workers > 0
        self._mover = Mover(options.device) if options.device else None
        if self._mover:
            reference.turn_pinning_off()
            reference.when_gone(self._mover.end_epoch)
        self._seed = None if options.seed is None else seed_for(options.seed, reference.is_stream())
        self._epoch: Epoch | None = None
        if self._seed is not None and self._has_workers:
            reference.wrap_worker_init(start_stock_worker)
        elif self._seed is not None:
            reference.wrap_fetcher(TrainersFetcher)
            self._epoch = begin_seeded_epoch(loader, self._seed)
        reference.hand_to(self)

    def next(self) -> Any:
        if self._epoch and self._epoch.is_outdated() and self._loader() is not None:
            return self._plain.start_again(self._loader())
        mover = self._mover
        batch = mover.next_batch(self._next_on_host) if mover else self._next_on_host()
        if epoch := self._epoch:
            epoch.deliver(self._plain.last_in_order() if self._has_workers else epoch.taken - 1)
        return batch

    def _next_on_host(self) -> Any:
        return self._plain.next_batch()

    def next_indices(self) -> Any:
        if epoch := self._epoch:
            return KeyedTask(epoch.next_indices(self._plain.next_indices), epoch.keys)
        return self._plain.next_indices()

    def begin_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._mover:
            self._mover.end_epoch()
        if self._seed is not None:
            self._epoch = begin_seeded_epoch(self._loader(), self._seed)
        super().begin_epoch(*args, **kwargs)
