"""A dataset whose samples draw from every kind of generator, and loaders that a seed fixes."""

import random
import time

import numpy as np
import torch
from torch.utils.data import default_collate

from shmloader import make_loader


class Transform:
    shared = np.random.RandomState()  # As MONAI keeps one.

    def __init__(self):
        self.own = [random.Random(), np.random.default_rng(), torch.Generator()]
        self.other = np.random.Generator(np.random.Philox())
        self.lazy = None

    def __call__(self):
        self.lazy = self.lazy or np.random.default_rng()
        python, numpy, torchs = self.own
        return [
            *(random.gauss(0, 1), np.random.randn(), torch.rand(1).item()),
            *(python.random(), numpy.random(), torch.rand(1, generator=torchs).item()),
            *(self.shared.rand(), self.other.random(), self.lazy.random()),
        ]


class Draws(torch.utils.data.Dataset):
    """(index, draws). `visit(index)` is called first."""

    def __init__(self, length=22, seconds=0.0, visit=int):
        self.length, self.seconds, self.visit = length, seconds, visit
        self.transforms = {"train": (Transform(),)}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.visit(index)
        if self.seconds:
            time.sleep(self.seconds)
        return index, torch.tensor(self.transforms["train"][0](), dtype=torch.float64)


class Mixup:
    rng = None

    def __call__(self, samples):
        self.rng = self.rng or random.Random()
        indices, draws = default_collate(samples)
        return indices, draws + self.rng.random() + np.random.rand()


def seeded(dataset=None, batch_size=4, seed=0, **options):
    if "sampler" not in options and "batch_sampler" not in options:
        options.setdefault("shuffle", True)
    return make_loader(Draws() if dataset is None else dataset, batch_size, seed=seed, **options)


def plain(batch):
    return [part.tolist() if isinstance(part, torch.Tensor) else part for part in batch]


def epochs(loader, count=2):
    return [[plain(batch) for batch in loader] for _ in range(count)]


def samples(batches):
    """(index, draws) for each sample."""
    return [pair for batch in batches for pair in zip(*plain(batch), strict=True)]
