"""pin_memory=True, through torch's real pin thread."""

import itertools
import threading

import pytest
import torch
from support.data import Items, MiB, Patterns
from support.pinning import pretend_accelerator

from shmloader import SerializationError, make_loader, stats


@pytest.fixture
def pinned_on(monkeypatch):
    return pretend_accelerator(monkeypatch.setattr)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("ring_bytes", [None, "64KiB"])
def test_epochs_and_breaks(pinned_on, persistent, ring_bytes):
    dataset = Patterns(64)
    options = {"persistent_workers": persistent, "ring_bytes": ring_bytes}
    loader = make_loader(dataset, 4, num_workers=2, pin_memory=True, **options)
    for _ in range(2):
        dataset.check(next(iter(loader)))
        dataset.check_epoch(list(loader))
    assert len(pinned_on) >= 2 * 2 * 16
    assert threading.current_thread() not in pinned_on
    del loader
    assert not any(thread.is_alive() for thread in pinned_on)


def test_pinning_frees_the_block_at_once(pinned_on):
    loader = make_loader(Patterns(100, MiB), num_workers=1, pin_memory=True)
    loader.dataset.check_epoch(list(loader))
    assert stats(loader).zero_copy == 100
    assert stats(loader).high_water_bytes <= 4 * MiB


def test_the_pin_thread_sends_the_backlog_of_long_index_lists(pinned_on):
    loader = make_loader(range(400_000), 50_000, num_workers=2, ring_bytes=1, pin_memory=True)
    assert torch.equal(torch.cat(list(loader)), torch.arange(400_000))
    assert len(pinned_on) == 8


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_the_pin_thread_survives_bad_batches(pinned_on):
    items = [torch.ones(1), threading.Lock(), Unloadable(), torch.zeros(1)]
    batches = iter(make_loader(Items(items.__getitem__, 4), None, num_workers=1, pin_memory=True))
    assert next(batches) == 1
    for _ in range(2):
        with pytest.raises(SerializationError):
            next(batches)
    assert list(itertools.chain(*batches)) == [0]
