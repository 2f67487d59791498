"""Has one rank on each host make a value, and passes that value's segments to the other ranks.

A *maker* is a rank that makes the value. Each other rank is the *guest* of one maker. The ranks
take four steps, and all of them exchange a message in each. No rank leaves early, as the others
would wait for it: an error goes into the rank's message, and then all ranks raise.

1. Each rank shows a small segment of its own, its *probe*.
2. Each names the lowest rank whose probe it can read, which is its maker.
3. The makers make the value, and offer it.
4. The guests open it. From then on, no rank needs another.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shmloader import _native
from shmloader._errors import SegmentError, ShmLoaderError, warn
from shmloader._os import backing, peers
from shmloader._shared.passing import dumps_for_a_rank

if _native.IS_LOADED:
    from shmloader import _core

T = TypeVar("T")


def one_for_each_host(group: object, what: str, make: Callable[[], T]) -> T:
    """`what` describes the value, and must be the same on all ranks."""
    if group is None:
        return make()
    ranks = _Ranks(group, what)
    makers, warning = _choose_makers(ranks, what)
    maker = makers[ranks.own]
    made: list[T] = []

    def offer() -> bytes | None:
        if maker != ranks.own:
            return None
        made.append(make())
        return dumps_for_a_rank(made[0]) if makers.count(maker) > 1 else None

    def accept() -> None:
        if not made:
            made.append(pickle.loads(offers[maker] or b""))

    offers = ranks.exchange(offer)
    ranks.exchange(accept)
    if warning:
        warn(warning)  # Not earlier, as a filter may raise it on this rank alone.
    return made.pop()


class _Ranks:
    """The ranks of a process group, numbered from 0 within that group."""

    def __init__(self, group: Any, what: str) -> None:
        import torch.distributed as dist

        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "group must be a torch.distributed process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, but got {group!r}"
            )
        self._group, self._what = group, what
        self.own = dist.get_rank(group)
        self.names = [f"rank {number}" for number in dist.get_process_group_ranks(group)]

    def exchange(self, step: Callable[[], T]) -> list[T]:
        """Returns every rank's result of `step`. If it raises on any rank, this raises on all."""
        try:
            result = step()
        except Exception as error:
            self._gather(_Failure.of(error))
            raise
        results = self._gather(result)
        for name, it in zip(self.names, results, strict=True):
            if isinstance(it, _Failure):
                where = ShmLoaderError(f"{name} could not make {self._what}:\n{it.traceback}")
                if (copy := it.copy()) is not None:
                    raise copy from where
                raise where
        return results

    def _gather(self, message: object) -> list[Any]:
        import torch

        messages = [None] * len(self.names)
        # Lightning's validation is in inference mode, whose tensors a collective cannot fill.
        with torch.inference_mode(False):
            torch.distributed.all_gather_object(messages, message, self._group)
        return messages


class _Failure(NamedTuple):
    pickled: bytes
    traceback: str

    @staticmethod
    def of(error: Exception) -> _Failure:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return _Failure(pickled, "".join(traceback.format_exception(error)))

    def copy(self) -> Exception | None:
        """None for an error that a pickle does not carry."""
        with contextlib.suppress(Exception):
            error: Exception = pickle.loads(self.pickled)
            return error
        return None


class _Card(NamedTuple):
    """What a rank says about itself."""

    what: str
    host: str
    probe: peers.Address | None
    token: bytes  # The probe's contents. Clones of one virtual machine may agree in all the rest.


class _Choice(NamedTuple):
    maker: int
    refusal: str  # Why that is not the host's lowest rank, or "".


def _choose_makers(ranks: _Ranks, what: str) -> tuple[list[int], str]:
    """Each rank's maker, which may be that rank itself, and what this rank should warn of."""
    probe: list[_core.Segment] = []  # It stays open until the others have tried it.
    cards = ranks.exchange(lambda: _show_probe(what, probe))
    for name, card in zip(ranks.names, cards, strict=True):
        if card.what != cards[0].what:
            raise ValueError(
                f"{ranks.names[0]} is making {cards[0].what}, but {name} {card.what}. "
                "All ranks of the group must make the same calls, in the same order."
            )
    choices = ranks.exchange(lambda: _try_probes(cards, ranks.own))
    # A rank that is itself a guest has nothing to offer.
    makers = [
        it.maker if choices[it.maker].maker == it.maker else n for n, it in enumerate(choices)
    ]
    hosts = [card.host for card in cards]
    apart = [n for n, maker in enumerate(makers) if maker == n != hosts.index(hosts[n])]
    if apart[:1] != [ranks.own]:
        return makers, ""
    return makers, (
        f"{', '.join(ranks.names[n] for n in apart)} cannot share {what} with the lower ranks on "
        f"the same host, and will hold a copy: {choices[ranks.own].refusal}. To share, ranks must "
        "run as one user, in one container or with one pid namespace."
    )


def _show_probe(what: str, keep: list[_core.Segment]) -> _Card:
    token, address = os.urandom(16), None
    if not _native.problem():
        probe = backing.create_segment(len(token))[0]
        probe.write(0, memoryview(token))
        keep.append(probe)
        address = peers.address_of(probe.fileno())
    return _Card(what, peers.host_id(), address, token)


def _try_probes(cards: list[_Card], own: int) -> _Choice:
    refusal = ""
    for number, card in enumerate(cards[:own]):
        if card.host == cards[own].host:
            if not (why := _why_unreadable(card)):
                return _Choice(number, refusal)
            refusal = refusal or why
    return _Choice(own, refusal)


def _why_unreadable(card: _Card) -> str:
    if _native.problem() or card.probe is None:
        return _native.problem() or "that needs Linux and shmloader's compiled module"
    try:
        handle = peers.open_address(card.probe)
        try:
            found = _core.open_segment(handle).read(0, len(card.token))
        finally:
            _core.close_handle(handle)
    except (OSError, SegmentError) as error:
        return str(error)
    return "" if found == card.token else "its memory is not the one that this rank can see"
