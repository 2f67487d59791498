"""The order of an epoch's samples, from any place in it."""

import contextlib
import copy
import itertools
import re
import zlib
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from shmloader._errors import ShmLoaderError
from shmloader._generators import GLOBAL
from shmloader._indices import index_key, snapshot
from shmloader._seeding.apart import OwnDraws
from shmloader._seeding.held import generators_of
from shmloader._seeding.keys import number_for
from shmloader._seeding.sampler_epoch import SamplerEpoch

_CHUNK, _READ_AHEAD = 4096, 256
# So many of an epoch's first indices can stand in for a batch whose samples are all bad.
_SPARES = 32
_END = object()


class Step(NamedTuple):
    """One task."""

    indices: Any
    samples: int
    first: int  # The position of its first sample.
    # These two say how far the epoch has come after it.
    position: int
    digest: int | None


class Samplers:
    """What any loader's samplers say of the rank and the epoch."""

    def __init__(self, loader: Any) -> None:
        sampler, batcher = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
        self.is_batched = batcher is not None
        self.top: Any = batcher if self.is_batched else sampler
        every = [self.top, getattr(batcher, "sampler", None), sampler]
        self.epoch = SamplerEpoch(every)
        # Not the process's rank: the ranks of a tensor-parallel group must get equal batches.
        shares = ((getattr(it, "rank", None), getattr(it, "num_replicas", None)) for it in every)
        whole = (int, np.integer)
        found = (share for share in shares if all(isinstance(it, whole) for it in share))
        self.rank, self.ranks = map(int, next(found, (0, 1)))  # type: ignore[arg-type]

    def sized(self, indices: Any) -> tuple[Any, int]:
        """A task that can be read more than once, and its number of samples."""
        if not self.is_batched:
            return indices, 1
        indices = indices if isinstance(indices, Sized) else list(indices)
        return indices, len(indices)


class Order(Samplers):
    """A SeededLoader's order. The *items* are the samples, or a custom batch sampler's batches.

    A position counts the items of all ranks.
    """

    def __init__(self, loader: Any, seed: int) -> None:
        super().__init__(loader)
        self.seed, self._dataset = seed, loader.dataset
        self._batcher = self.top if type(self.top) is BatchSampler else None
        source: Any = self.top if self._batcher is None else self._batcher.sampler
        self._source: Any = source
        self._items_are_batches = self.is_batched and self._batcher is None
        self._is_shuffle = (
            type(source) is RandomSampler
            and not source.replacement
            and source.num_samples == len(source.data_source)
        )
        self._is_known = self._is_shuffle or type(source) in (SequentialSampler, DistributedSampler)
        self.spares: list[Any] = []

    def __len__(self) -> int:
        return len(self.top)

    def __iter__(self) -> Iterator[Any]:
        """torch's iterator calls this, but only a driver may take the indices."""
        raise ShmLoaderError("seed= cannot be used here: shmloader does not know this iterator.")
        yield

    def describe(self) -> str:
        """A position means the same only in orders with the same description."""
        source = self._source
        name = type(source).__name__
        if isinstance(source, DistributedSampler):
            shuffle, seed = (getattr(source, it, None) for it in ("shuffle", "seed"))
            name += f"(shuffle={bool(shuffle)}, seed={seed})"
        if type(source) is DistributedSampler:
            return name
        if self._is_shuffle:
            return f"a shuffle of {len(source)} samples" + self._own_seed()
        unit = "batches" if self._items_are_batches else "samples"
        ranks = f" on {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{unit} from a {name}{ranks}"

    def _own_seed(self) -> str:
        generator = self._source.generator
        is_own = generator is not None and generator is not GLOBAL["torch"]
        return f" by a generator with the seed {generator.initial_seed()}" if is_own else ""

    def steps(self, key: str, position: int, digest: int | None) -> Iterator[Step]:
        draws: Any = contextlib.nullcontext()
        if self._is_known:
            items, first, digest = self._open_known(key, position), position, None
        else:
            draws, items, first, digest = self._open_and_check(key, position, digest)
        if self._batcher is not None:
            batcher = self._batcher
            items = iter(BatchSampler(items, batcher.batch_size, batcher.drop_last))
        for indices, count in self._in_chunks(items, draws):
            if digest is not None:
                digest = _digest(indices if self.is_batched else [indices], digest)
            position += self.ranks * (1 if self._items_are_batches else count)
            yield Step(indices, count, first + self.rank, position, digest)
            first += self.ranks * count

    def _in_chunks(self, tasks: Iterator[Any], draws: Any) -> Iterator[tuple[Any, int]]:
        """Changing the generators' states takes as long as many indices do."""
        most = 1 if self._is_known else _READ_AHEAD
        while True:
            chunk, samples = [], 0
            with draws:
                while samples < most and (indices := next(tasks, _END)) is not _END:
                    chunk.append(self.sized(indices))
                    samples += chunk[-1][1] or 1
            yield from chunk
            if samples < most:
                return

    def _open_known(self, key: str, position: int) -> Iterator[Any]:
        source, skipped = self._source, position // self.ranks
        if self._is_shuffle:
            order = np.arange(len(source), dtype=np.min_scalar_type(len(source)))
            # NumPy keeps RandomState's results the same in every version.
            number = number_for(f"{key}/shuffle{self._own_seed()}")
            np.random.RandomState([number >> at & 0xFFFFFFFF for at in (0, 32, 64)]).shuffle(order)
            self.spares = order[:_SPARES].tolist()
            chunks = (order[at : at + _CHUNK].tolist() for at in range(skipped, len(order), _CHUNK))
            return itertools.chain.from_iterable(chunks)
        if position % self.ranks:
            source, skipped = _deal_the_rest(source, position), 0
        return itertools.islice(self._note_spares(iter(source)), skipped, None)

    def _open_and_check(
        self, key: str, position: int, expected: int | None
    ) -> tuple[OwnDraws, Iterator[Any], int, int | None]:
        # A state is the same on every rank, so it cannot hold a digest of one rank's indices.
        if self.ranks > 1 and position:
            expected = self._open(key, position)[3]
        draws, items, first, digest = self._open(key, position)
        if position and digest != expected:
            raise ShmLoaderError(
                f"cannot resume: the {type(self._source).__name__} does not repeat the order that "
                "it had when the state was taken. Its order may depend only on set_epoch, and on "
                "draws from the global generators or from generators that it seeds itself."
            )
        return draws, items, first, digest if self.ranks == 1 else None

    def _open(self, key: str, position: int) -> tuple[OwnDraws, Iterator[Any], int, int]:
        held = generators_of(self._source, None, without=self._dataset)
        samples = digest = 0
        with (draws := OwnDraws(key, held)):
            items = iter(self._source)
            if self._items_are_batches:
                items = (self.sized(batch)[0] for batch in items)
            items = self._note_spares(map(snapshot, items))
            skipped = itertools.islice(items, position // self.ranks)
            while chunk := list(itertools.islice(skipped, _CHUNK)):
                chunk = self._samples_of(chunk)
                samples, digest = samples + len(chunk), _digest(chunk, digest)
        return draws, items, samples * self.ranks, digest

    def _samples_of(self, items: list[Any]) -> list[Any]:
        return [index for batch in items for index in batch] if self._items_are_batches else items

    def _note_spares(self, items: Iterator[Any]) -> Iterator[Any]:
        head = list(itertools.islice(items, 2 if self._items_are_batches else _SPARES))
        self.spares = self._samples_of(head)[:_SPARES]
        return itertools.chain(head, items)


def _deal_the_rest(sampler: Any, position: int) -> list[int]:
    """This rank's share, where another number of ranks has had the samples before `position`."""
    alone, length, ranks = copy.copy(sampler), len(sampler.dataset), sampler.num_replicas
    vars(alone).update(rank=0, num_replicas=1, num_samples=length, total_size=length)
    order, left = list(alone), length - position
    # Every rank needs the same number, which the sampler gets by dropping or by repeating a few.
    end = position + (left - left % ranks if sampler.drop_last else left + -left % ranks)
    return [order[at % length] for at in range(position + sampler.rank, end, ranks)]


def _digest(indices: Any, so_far: int) -> int:
    """It does not depend on how the indices are divided among the calls."""
    text = "".join([f"{index_key(index)!r}," for index in indices])
    return zlib.crc32(re.sub(" at 0x[0-9a-fA-F]+", "", text).encode(errors="replace"), so_far)
