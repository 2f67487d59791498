"""Accelerate's prepare(), which builds a new loader from the settings of the one it is given."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from checks import assert_carried, check_failures, installed, run_checks
from support.data import Patterns
from support.draws import epochs, seeded
from torch.utils.data import DataLoader

import shmloader

DATASET = Patterns(32)
OPTIONS = {"batch_size": 4, "num_workers": 2}


def prepare(loader, **configuration):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
    return accelerator.prepare(loader)


def with_make_loader():
    original = shmloader.make_loader(DATASET, persistent_workers=True, **OPTIONS)
    prepared = prepare(original)
    for _ in range(2):
        DATASET.check_epoch(prepared)
    assert_carried(prepared, 16, zero_copy=16)
    assert_carried(original, 16)


def with_install():
    with installed():
        original = DataLoader(DATASET, **OPTIONS)
        DATASET.check_epoch(prepared := prepare(original))
        assert_carried(prepared, 8, zero_copy=8)
        assert_carried(original, 8)


def stock_is_reported_as_stock():
    assert shmloader.stats(prepare(DataLoader(DATASET, **OPTIONS))).transport == "stock"


def shuffles_as_without_workers():
    def order(workers):
        torch.manual_seed(0)
        loader = prepare(shmloader.make_loader(DATASET, 4, shuffle=True, num_workers=workers))
        return loader, [DATASET.check(batch) for batch in loader]

    loader, got = order(2)
    assert got == order(0)[1]
    assert_carried(loader, 8)


def skips_batches_to_resume():
    prepared = prepare(shmloader.make_loader(DATASET, **OPTIONS))
    rest = Accelerator(cpu=True).skip_first_batches(prepared, 3)
    assert [i for batch in rest for i in DATASET.check(batch)] == list(range(12, 32))
    assert_carried(rest, 5)


def stateful():
    prepared = prepare(shmloader.make_loader(DATASET, **OPTIONS), use_stateful_dataloader=True)
    DATASET.check_epoch(prepared)
    assert_carried(prepared, 8)


def keeps_a_seed_and_gives_no_state():
    def two_epochs(workers):
        original = seeded(shuffle=False, num_workers=workers)
        got = epochs(prepared := prepare(original))
        with pytest.raises(shmloader.ShmLoaderError, match="Accelerate's copy has none"):
            original.state_dict()
        with pytest.raises(AttributeError):
            prepared.state_dict()
        return got

    assert two_epochs(1) == two_epochs(3) == epochs(seeded(shuffle=False))


def failures():
    check_failures(lambda dataset, **options: prepare(shmloader.make_loader(dataset, **options)))


if __name__ == "__main__":
    run_checks(
        with_make_loader,
        with_install,
        stock_is_reported_as_stock,
        shuffles_as_without_workers,
        skips_batches_to_resume,
        stateful,
        keeps_a_seed_and_gives_no_state,
        failures,
    )
