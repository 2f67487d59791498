"""Counts a seeded loader's epochs and batches, and gives each task its keys."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shmloader._errors import ShmLoaderError
from shmloader._seeding.keys import Keys
from shmloader._seeding.order import Order, Samplers, Step


class Place(NamedTuple):
    """Where the next batch is. After an epoch's last batch, that is the next epoch's start."""

    epoch: int = 0
    position: int = 0
    epochs_used: int = 0  # More than `epoch + 1` if the loop has looked into another iterator.
    digest: int | None = None  # Of the indices before `position`, unless we know the sampler.
    sampler_epoch: int | None = None
    finished_sampler_epoch: int | None = None  # That of the epoch which has just ended.


class Progress:
    """That of one loader. It follows the iterator that gave a batch last."""

    def __init__(self) -> None:
        self.place = Place()
        self.is_restored = False  # Whether the next iterator is to go on from `place`.
        self.is_bypassed = False  # Whether a framework iterates a copy of the loader in its place.
        self.restores = 0  # An iterator from before a restore no longer counts.

    def restore(self, place: Place) -> None:
        self.place, self.is_restored = place, True
        self.restores += 1

    def note_copy(self) -> None:
        if self.is_restored:
            raise ShmLoaderError(
                "a state was loaded into a loader, but a framework iterates a copy of that loader, "
                "which would start from the beginning. Leave the state to Lightning's checkpoint, "
                "or load it into the loader that the framework has returned."
            )
        self.is_bypassed = True

    def begin_epoch(self, samplers: Samplers, seed: int) -> "Epoch":
        start = self.resumed_place(samplers) if self.is_restored else self._next_place(samplers)
        self.is_bypassed = False
        if not isinstance(samplers, Order):  # There is no state, so each iterator is an epoch.
            self.place = Place(epochs_used=start.epoch + 1)
        return Epoch(self, samplers, seed, start)

    def _next_place(self, samplers: Samplers) -> Place:
        """An iterator that has given no batch uses up no epoch, as Lightning makes spare ones."""
        told = samplers.epoch.get()
        return Place(max(self.place.epochs_used, told or 0), sampler_epoch=told)

    def resumed_place(self, samplers: Samplers) -> Place:
        """Raises if the epoch that the program has set does not fit the restored place."""
        place, told = self.place, samplers.epoch.told()
        if told is None:
            if place.sampler_epoch is not None:
                samplers.epoch.restore(place.sampler_epoch)
            return place._replace(finished_sampler_epoch=None)
        if told == place.finished_sampler_epoch:
            return place
        if place.position and place.sampler_epoch in (told, None):
            return place._replace(sampler_epoch=told)
        stored = place.sampler_epoch if place.position else place.finished_sampler_epoch
        if stored is not None and (told < stored or (place.position and told > stored + 1)):
            raise ShmLoaderError(
                f"cannot resume: the state was taken after set_epoch({stored}), but the program "
                f"has now called set_epoch({told}). Save your loop's epoch with the state, and "
                "start the loop there."
            )
        return Place(max(place.epochs_used, told), sampler_epoch=told)


class Epoch:
    """One pass of a seeded loader. With an `Order`, it also supplies the indices."""

    def __init__(self, progress: Progress, samplers: Samplers, seed: int, start: Place) -> None:
        self._progress, self._samplers, self._start = progress, samplers, start
        self._restores = progress.restores
        # Whether the program has resumed an epoch whose last batch it has had.
        self._is_over = is_over = start.finished_sampler_epoch is not None
        order = samplers if isinstance(samplers, Order) else None
        self._name = f"{seed if order is None else order.seed}/{start.epoch}"
        self._steps: Iterator[tuple[Step | None, bool]] | None = None
        if order is not None:
            self._steps = self._steps_of(order, self._name, start, is_over)
        self._told, self._is_begun = start.sampler_epoch, order is None or progress.is_restored
        self._samples = self.taken = 0  # How many samples and tasks have been taken.
        self._places: dict[int, Place] = {}  # By task, where we are once it is delivered.
        # The keys and the number of samples of the task that was taken last.
        self.keys, self.count = Keys(self._name, 0, 1), 0

    @property
    def spares(self) -> list[Any] | None:
        """The indices that stand in for bad ones, if the order has chosen them."""
        return self._samplers.spares if isinstance(self._samplers, Order) else None

    @staticmethod
    def _steps_of(order: Order, name: str, start: Place, is_over: bool) -> Iterator[Any]:
        """Each step, and whether it is the last. An epoch with no steps gives one None."""
        steps = iter(()) if is_over else order.steps(name, start.position, start.digest)
        step = next(steps, None)
        for following in steps:
            yield step, False
            step = following
        yield step, True

    def is_outdated(self) -> bool:
        """Whether this is the first `next()`, and the epoch has changed since `iter()`.

        Lightning calls `set_epoch` in between, after a checkpoint from an epoch's end. And in
        zip(loader, loader), the other iterator has taken this epoch.
        """
        if self._is_begun:
            return False
        self._is_begun = True
        is_taken = self._progress.place.epochs_used > self._start.epoch
        return is_taken or self._samplers.epoch.get() != self._told

    def next_indices(self, from_the_sampler: Callable[[], Any]) -> Any:
        samplers = self._samplers
        if self._steps is None:
            indices, count = samplers.sized(from_the_sampler())
            first = self._samples * samplers.ranks + samplers.rank
            self._samples += count
        else:
            step, is_last = next(self._steps)
            if not self._is_begun:
                self._told = samplers.epoch.get()  # A sampler may count its own epochs.
            if step is None:
                self._is_begun = True
                self._reach(self._start if self._is_over else self._end())
                raise StopIteration
            indices, count, first, position, digest = step
            place = self._start._replace(position=position, digest=digest)
            self._places[self.taken] = self._end() if is_last else place
        self.keys, self.count = Keys(self._name, first, samplers.ranks), count
        self.taken += 1
        return indices

    def _end(self) -> Place:
        start, now = self._start, self._samplers.epoch.get()
        return Place(start.epoch + 1, sampler_epoch=now, finished_sampler_epoch=start.sampler_epoch)

    def deliver(self, task: int) -> None:
        if place := self._places.pop(task, None):
            self._reach(place)

    def _reach(self, place: Place) -> None:
        progress = self._progress
        if progress.restores == self._restores:
            used = max(progress.place.epochs_used, place.epoch + (place.position > 0))
            epoch = place.epoch if place.position else used
            progress.place = place._replace(epoch=epoch, epochs_used=used)
            progress.is_restored = False
