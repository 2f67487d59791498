"""shmloader doctor module:callable."""

import itertools
import json
import random
import re
import time

import numpy as np
import pytest
import torch
from support.data import Items, MiB
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from shmloader import make_loader
from shmloader._cli.checkup import draws, growth, seeds, streams
from shmloader._cli.main import main


class Augmented(torch.utils.data.Dataset):
    def __init__(self, draw):
        self.draw, self.rng = draw, np.random.default_rng()

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.tensor(index + self.draw(self, index))


def from_its_own(dataset, index):
    return dataset.rng.random()


def seeded_by(seed):
    def start(worker):
        get_worker_info().dataset.rng = np.random.default_rng(seed(get_worker_info()))

    return start


def loader_of(draw, **options):
    return DataLoader(Augmented(draw), 4, shuffle=True, num_workers=2, **options)


def seeded_on_first_use(dataset, index):
    if "own" not in vars(dataset):
        dataset.own = random.Random(random.random())
    return dataset.own.random()


@pytest.mark.parametrize(
    ("source", "where"),
    [
        (
            Augmented(from_its_own),
            "in every worker and in every epoch. Each worker gets a copy of dataset.rng",
        ),
        (Augmented(lambda it, _: it.rng.random() + random.random()), "in every worker and"),
        (Augmented(lambda it, index: index > 60 and it.rng.random()), "in every worker and"),
        (Augmented(lambda it, _: it.rng.random() < 0.5), "in every worker and"),
        (loader_of(from_its_own, persistent_workers=True), "in every worker."),
        (
            loader_of(from_its_own, worker_init_fn=seeded_by(lambda info: info.id)),
            "in every epoch.",
        ),
        (loader_of(lambda *_: np.random.rand(), worker_init_fn=np.random.seed), "in every epoch."),
    ],
)
def test_repeated_draws_are_found(source, where):
    [(finding, _)] = draws.find(source)
    assert f"The same random draws come {where}" in finding and "worker_init_fn" in finding


@pytest.mark.parametrize(
    "source",
    [
        range(1),
        Augmented(lambda *_: 0),
        Augmented(lambda *_: random.random() + np.random.rand() + float(torch.rand(()))),
        Augmented(lambda *_: random.random() < 0.01),
        Augmented(lambda _, index: np.random.default_rng(index).random()),
        Augmented(lambda *_: np.random.default_rng().random()),
        Augmented(seeded_on_first_use),
        loader_of(lambda *_: random.random(), persistent_workers=True),
        loader_of(from_its_own, worker_init_fn=seeded_by(lambda info: info.seed)),
        DataLoader(Augmented(lambda *_: random.random()), None),
    ],
)
def test_sound_draws_pass(source):
    assert draws.find(source) == []


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make(get_worker_info()))


@pytest.mark.parametrize(
    ("make", "is_whole"),
    [
        (lambda _: range(50), True),
        (lambda _: itertools.count(), True),
        (lambda _: random.sample(range(50), 50), True),
        (lambda _: ({"id": str(n), "noisy": n + random.random()} for n in range(50)), True),
        (lambda _: random.sample(range(200_000), 200_000), True),
        (lambda _: ({"step": n, "x": torch.rand(2)} for n in range(50)), False),
        (lambda _: (random.randrange(10**5) for _ in range(5000)), False),
        (lambda info: range(info.id, 50, 2), False),
        (lambda info: enumerate(range(info.id, 50, 2)), False),
        (lambda _: ((torch.rand(2), n % 2) for n in range(50)), False),
        (lambda _: (), False),
    ],
)
def test_a_stream_that_every_worker_yields_whole(make, is_whole):
    assert ["get_worker_info" in it.text for it in streams.find(Stream(make))] == [True] * is_whole


def leaky():
    kept = []
    return Items(lambda _: kept.append(np.ones(MiB, np.uint8)) or time.sleep(0.002) or 0, 20)


def sound():
    return loader_of(lambda *_: random.random())


def with_no_workers():
    return DataLoader(Augmented(from_its_own), 4)


def failing():
    return Items(lambda _: 1 / 0, 4)


@pytest.mark.needs("/proc")
def test_the_command(capsys, monkeypatch):
    monkeypatch.syspath_prepend(".")
    assert main(["doctor", "test_checkup:leaky", "--json"]) == 1
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert findings["random draws"] == [] and "keeps growing" in findings["memory"][0]
    monkeypatch.setattr(growth, "_SECONDS", 1)
    assert main(["doctor", "test_checkup:sound"]) == 0
    assert capsys.readouterr().out.endswith("  random draws  sound\n  memory        sound\n")
    assert main(["doctor", "test_checkup:with_no_workers"]) == 0
    assert "sound with your num_workers=0, but not with more" in capsys.readouterr().out
    assert main(["doctor", "test_checkup:absent"]) == main(["doctor", "test_checkup:failing"]) == 2


CALLS = itertools.count()


def with_a_counter(index):
    return {"label": index, "image": next(CALLS)}


def in_the_default_dtype(index):
    return torch.ones(1) * index


def test_a_seeds_word_is_checked():
    assert seeds.find(make_loader(Augmented(from_its_own), 4, True, seed=0)) == []
    [finding] = seeds.find(make_loader(Items(with_a_counter, 40), 4, seed=0))
    assert re.match(r"batch\['image'\] of batch \d differs between no workers and 3", finding.text)


def test_a_setting_that_a_spawned_worker_lacks():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "seed": 0}
    torch.set_default_dtype(torch.float64)
    try:
        [finding] = seeds.find(make_loader(Items(in_the_default_dtype, 8), 4, **options))
    finally:
        torch.set_default_dtype(torch.float32)
    assert "torch.set_default_dtype" in finding.text
