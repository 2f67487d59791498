"""torchdata's StatefulDataLoader, which has an iterator and a worker loop of its own."""

import itertools
import pickle

import pytest
import torch
from checks import assert_carried, check_failures, installed, run_checks
from support import draws
from support.data import Patterns
from torchdata.stateful_dataloader import StatefulDataLoader

import shmloader

DATASET = Patterns(40)


class Stream(torch.utils.data.IterableDataset):
    """Keeps its place in a tensor, which travels with each batch as the worker's state."""

    def __init__(self):
        self.done = torch.tensor(0)

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for index in range(worker.id, len(DATASET), worker.num_workers)[int(self.done) :]:
            self.done = self.done + 1
            yield DATASET[index]
        self.done = torch.tensor(0)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def on_ring(dataset, start_method=None, **options):
    options = {"batch_size": 4, "num_workers": 2} | options
    context = shmloader.RingContext(start_method)
    return StatefulDataLoader(dataset, multiprocessing_context=context, **options)


def indices(batches):
    return [index for batch in batches for index in DATASET.check(batch)]


def epochs():
    for persistent in (False, True):
        loader = on_ring(DATASET, persistent_workers=persistent)
        for _ in range(2):
            DATASET.check_epoch(loader)
        assert_carried(loader, 20, zero_copy=20)


def spawned_workers():
    DATASET.check_epoch(loader := on_ring(DATASET, "spawn", num_workers=1))
    assert_carried(loader, 10)


def with_install():
    with installed():
        DATASET.check_epoch(loader := StatefulDataLoader(DATASET, 4, num_workers=2))
        assert_carried(loader, 10)


def resumes_mid_epoch():
    for dataset, options in ((DATASET, {"shuffle": True}), (Stream(), {})):
        batches = iter(first := on_ring(dataset, **options))
        head = indices(itertools.islice(batches, 3))
        checkpoint = pickle.dumps(first.state_dict())
        tail = indices(batches)
        assert sorted(head + tail) == list(range(40))

        resumed = on_ring(dataset, **options)
        resumed.load_state_dict(pickle.loads(checkpoint))
        assert indices(resumed) == tail
        assert_carried(resumed, 7)


def with_a_seed():
    context = shmloader.RingContext(seed=0)
    loader = StatefulDataLoader(draws.Draws(), 4, num_workers=2, multiprocessing_context=context)
    assert draws.epochs(loader) == draws.epochs(draws.seeded(shuffle=False))


def failures():
    check_failures(on_ring)


def refuses_restarts():
    context = shmloader.RingContext(max_restarts=1)
    with pytest.raises(shmloader.ShmLoaderError, match=r"max_restarts.*torchdata's workers"):
        iter(StatefulDataLoader(DATASET, num_workers=1, multiprocessing_context=context))


if __name__ == "__main__":
    run_checks(
        epochs,
        spawned_workers,
        with_install,
        resumes_mid_epoch,
        with_a_seed,
        failures,
        refuses_restarts,
    )
