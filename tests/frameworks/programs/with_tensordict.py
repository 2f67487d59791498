"""TensorDict batches. The library registers reducers of its own with multiprocessing."""

import tensordict
import torch
from checks import assert_carried, run_checks
from support.data import KiB, as_is, assert_same, pattern
from tensordict import TensorDict

import shmloader


@tensordict.tensorclass
class Sample:
    pixels: torch.Tensor
    index: torch.Tensor


PIXELS = torch.stack([pattern(index, 64 * KiB) for index in range(16)])
TABLE = TensorDict(
    {"pixels": PIXELS, "nested": {"index": torch.arange(16)}, "split": "train"}, batch_size=[16]
)


def compare(dataset, collate, locked=False):
    loader = shmloader.make_loader(dataset, 4, collate_fn=collate, num_workers=2)
    alone = shmloader.make_loader(dataset, 4, collate_fn=collate)
    for got, expected in zip(loader, alone, strict=True):
        assert type(got) is type(expected)
        assert (got.batch_size, got.is_locked) == (expected.batch_size, locked)
        assert_same(sorted(got.to_dict().items()), sorted(expected.to_dict().items()))
    assert_carried(loader, 4)


def indexed_by_batch():
    compare(TABLE, as_is)


def stacked():
    compare(list(TABLE), torch.stack)


def stacked_lazily():
    compare(list(TABLE), tensordict.lazy_stack)


def locked():
    compare(TABLE, TensorDict.lock_, locked=True)


def consolidated():
    # The library's own reducer unlocks it and reorders its keys, on stock too.
    compare(TABLE, TensorDict.consolidate, locked=False)


def tensor_class():
    compare(Sample(PIXELS, torch.arange(16), batch_size=[16]), as_is)


def memory_mapped():
    table = TABLE.memmap("table")
    compare(table, as_is, locked=table[[0]].is_locked)


if __name__ == "__main__":
    run_checks(
        indexed_by_batch, stacked, stacked_lazily, locked, consolidated, tensor_class, memory_mapped
    )
