"""`device=` for an iterator that is not on the ring. It imports where the ring cannot work."""

from typing import Any

from shmloader._compat.driven import IteratorRef, PlainDriver
from shmloader._device.mover import Mover


class OffRingDriver(PlainDriver):
    """Make it before the iterator has started any workers."""

    def __init__(self, iterator: Any, device: str | None) -> None:
        super().__init__(reference := IteratorRef(iterator))
        self._mover = Mover(device) if device else None
        if self._mover:
            reference.turn_pinning_off()
            reference.when_gone(self._mover.end_epoch)
        reference.hand_to(self)

    def next(self) -> Any:
        return self._mover.next_batch(self._next_on_host) if self._mover else self._next_on_host()

    def _next_on_host(self) -> Any:
        return self._plain.next_batch()

    def begin_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._mover:
            self._mover.end_epoch()
        super().begin_epoch(*args, **kwargs)
