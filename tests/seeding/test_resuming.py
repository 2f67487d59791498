"""SeededLoader.state_dict() and load_state_dict()."""

import copy
import itertools
import json
import random
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.draws import Draws, Mixup, epochs, plain, samples, seeded
from support.faults import Faults
from torch.utils.data import DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

from shmloader import ShmLoaderError

EPOCHS = 3


class Buckets(Sampler):
    def __init__(self, rank=0, num_replicas=1):
        self.rank, self.num_replicas, self.epoch = rank, num_replicas, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(22), 22)
        batches = [order[at : at + random.randint(1, 4)] for at in range(0, 22, 4)]
        return iter(batches[self.rank :: self.num_replicas])


LOADERS = {
    "shuffle": lambda: {"collate_fn": Mixup()},
    "in order": lambda: {"shuffle": False, "drop_last": True},
    "no batches": lambda: {"dataset": Draws(5), "batch_size": None},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1] * 22, 10)},
    "distributed": lambda: {"sampler": DistributedSampler(range(22), 3, 1)},
    "buckets": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
    "buckets on ranks": lambda: {"batch_sampler": Buckets(1, 2), "batch_size": 1},
}


def train(loader, sets_epoch, first_epoch=0):
    """For each step, its epoch, its batch and the state after it."""
    for epoch in range(first_epoch, EPOCHS):
        for sampler in (loader.sampler, loader.batch_sampler) if sets_epoch else ():
            getattr(sampler, "set_epoch", int)(epoch)
        for batch in loader:
            yield epoch, plain(batch), json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_at_any_step_gives_the_rest_of_the_run(kind, sets_epoch):
    whole = list(train(seeded(**LOADERS[kind](), num_workers=2), sets_epoch))
    for step, (epoch, _, state) in enumerate(whole):
        # A loop that calls set_epoch may also start at the epoch in which it saved.
        for first_epoch in {state["epoch"], epoch} if sets_epoch else {state["epoch"]}:
            workers = {"num_workers": 3, "persistent_workers": step % 2} if step % 3 == 0 else {}
            loader = seeded(**LOADERS[kind](), **workers)
            loader.load_state_dict(state)
            assert loader.state_dict() == state
            iter(loader)  # Lightning does this before it calls set_epoch.
            assert list(train(loader, sets_epoch, first_epoch)) == whole[step + 1 :], step


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2, "transport": "stock"}], ids=str)
def test_states_do_not_depend_on_the_transport_or_the_device(settings):
    expected = [state for *_, state in train(seeded(num_workers=2, device="cpu"), False)]
    assert [state for *_, state in train(seeded(device="cpu", **settings), False)] == expected


def state_after(steps, loader):
    assert len(list(itertools.islice(loader, steps))) == steps
    return loader.state_dict()


def test_no_skipped_sample_is_loaded_and_the_batch_size_may_change():
    loaded = []
    loader = seeded(Draws(visit=loaded.append), batch_size=5)
    loader.load_state_dict(state_after(3, seeded()))
    rest = samples(seeded())[12:]
    assert samples(loader) == rest
    assert set(loaded) == {index for index, _ in rest}


def test_a_look_into_another_iterator_does_not_take_the_state():
    next(batches := iter(loader := seeded()))
    next(iter(loader))
    next(batches)
    assert epochs(resumed(loader.state_dict())) == [list(map(plain, batches)), *epochs(loader, 1)]


def test_a_running_loader_can_go_back():
    loader = seeded(num_workers=2, persistent_workers=True)
    state, expected = state_after(2, loader), epochs(seeded())
    list(loader)
    loader.load_state_dict(state)
    assert epochs(copy.deepcopy(resumed(state))) == epochs(loader) == [expected[0][2:], expected[1]]


def resumed(state, **options):
    (loader := seeded(**options)).load_state_dict(state)
    return loader


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_has_raised_is_loaded_again_only_if_none_followed(workers, tmp_path):
    faults = Faults(tmp_path, {5: ["raise"]})
    loader = seeded(Draws(visit=faults.at), shuffle=False, num_workers=workers)
    next(batches := iter(loader))
    with pytest.raises(ValueError, match="corrupt"):
        next(batches)
    assert loader.state_dict()["position"] == 4
    next(batches)
    assert loader.state_dict()["position"] == 12


def test_a_batch_of_bad_samples_gets_the_same_stand_in_after_a_resume(tmp_path):
    dataset = Draws(visit=Faults(tmp_path, {20: ["raise"] * 99, 21: ["raise"] * 99}).at)
    options = {"dataset": dataset, "shuffle": False, "max_bad_samples": 2}
    whole = epochs(seeded(num_workers=1, **options), 1)[0]
    state = state_after(4, seeded(shuffle=False))
    assert whole[-1][0] == [0, 0]
    assert epochs(resumed(state, num_workers=3, **options), 1)[0] == whole[4:]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("counts", [(2, 3, 4), (4, 1, 3), (3, 2, 5)])
def test_another_number_of_ranks_gets_each_remaining_sample_once(counts, drop_last):
    def loader(ranks, rank):
        sampler = DistributedSampler(range(50), ranks, rank, drop_last=drop_last)
        sampler.set_epoch(2)
        return seeded(Draws(50), 2, sampler=sampler)

    whole, got, state = samples(loader(1, 0)), [], None
    for ranks, steps in zip(counts, (2, 1, None), strict=True):
        loaders = [loader(ranks, rank) for rank in range(ranks)]
        for each in loaders if state else ():
            each.load_state_dict(state)
        shares = [samples(itertools.islice(each, steps)) for each in loaders]
        got += itertools.chain(*zip(*shares, strict=True))
        state = loaders[0].state_dict()
        assert all(each.state_dict() == state for each in loaders)
    assert got[:50] == whole[: len(got)] and abs(len(got) - 50) < counts[-1]
    assert len(got) <= 50 if drop_last else len(got) >= 50
    assert (state["epoch"], state["position"]) == (3, 0)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({}, {"seed": 1}, "its seed is 0, and the loader's is 1"),
        ({}, {"dataset": Draws(23)}, "its dataset length is 22, and the loader's is 23"),
        ({}, {"shuffle": False}, "its order is a shuffle of 22 samples"),
        ({"format": 2}, {}, "format 2.*Upgrade"),
        ({"format": None}, {}, "not the state_dict"),
        ({"position": -1}, {}, "damaged.*position"),
    ],
)
def test_a_state_that_does_not_fit(change, options, cause):
    loader = seeded(**options)
    with pytest.raises(ValueError, match=cause):
        loader.load_state_dict(state_after(2, seeded()) | change)
    assert epochs(loader) == epochs(seeded(**options))


class Unrepeatable:
    def __init__(self, ranks):
        self.rank, self.num_replicas = 0, ranks

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(22), 22))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 1), (2, 0)])
def test_a_sampler_that_does_not_repeat_its_order(ranks, workers):
    state = state_after(3, seeded(sampler=Unrepeatable(ranks)))
    loader = resumed(state, sampler=Unrepeatable(ranks), num_workers=workers)
    for _ in range(2):
        with pytest.raises(ShmLoaderError, match="Unrepeatable does not repeat the order"):
            next(iter(loader))


def test_set_epoch_after_a_resume():
    def loader(epoch):
        (sampler := DistributedSampler(range(22), 1, 0)).set_epoch(epoch)
        return seeded(sampler=sampler)

    state = state_after(2, loader(3))
    (following := loader(4)).load_state_dict(state)  # As after limit_train_batches.
    assert epochs(following, 1) == epochs(loader(4), 1)
    (wrong := loader(1)).load_state_dict(state)
    with pytest.raises(ShmLoaderError, match=r"after set_epoch\(3\).*now called set_epoch\(1\)"):
        list(wrong)
    (wrong := loader(1)).load_state_dict(state_after(6, loader(3)))
    with pytest.raises(ShmLoaderError, match=r"after set_epoch\(3\)"):
        list(wrong)


def test_a_loader_that_a_framework_has_copied_gives_and_takes_no_state():
    def copy_of(loader):
        context = loader.multiprocessing_context
        return DataLoader(loader.dataset, num_workers=1, multiprocessing_context=context)

    list(copy_of(loader := seeded(num_workers=1)))
    with pytest.raises(ShmLoaderError, match="a framework iterates a copy"):
        loader.state_dict()
    with pytest.raises(ShmLoaderError, match="would start from the beginning"):
        list(copy_of(resumed(state_after(1, seeded()), num_workers=1)))


def test_torch_distributed_checkpoint_and_torch_save(tmp_path):
    state = state_after(2, saved := seeded())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is no process group.
        dcp.save({"loader": saved}, checkpoint_id=tmp_path)
        dcp.load({"loader": (loader := seeded())}, checkpoint_id=tmp_path)
    assert epochs(loader, 1)[0] == epochs(seeded(), 1)[0][2:]
    torch.save(state, tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True) == state


def test_a_stored_state_of_format_1():
    stored = json.loads((Path(__file__).parents[1] / "stored/seeded_state_1.json").read_text())
    assert [batch[0] for batch in epochs(resumed(stored["state"]), 1)[0]] == stored["rest"]
