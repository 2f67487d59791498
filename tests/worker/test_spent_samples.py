"""Between two batches, a worker keeps its samples' plain memory and nothing else of them."""

import weakref

import numpy as np
import torch
from support.data import MiB

from shmloader._worker.spent_samples import SpentSamples


def test_each_samples_memory_is_freed_just_before_the_next_is_loaded():
    samples = [{"image": (torch.ones(4), [np.ones(4)]), "label": 1} for _ in range(2)]
    memory = [
        [weakref.ref(tensor.untyped_storage()), weakref.ref(array)]
        for tensor, [array] in (sample["image"] for sample in samples)
    ]
    (spent := SpentSamples()).keep(samples, 2 * MiB)
    del samples

    def alive():
        return [sum(part() is not None for part in parts) for parts in memory]

    assert [alive()] + [alive() for _ in spent.free_along(range(2))] == [[2, 2], [0, 2], [0, 0]]


def test_memory_that_leads_to_another_object_is_not_kept():
    owner = np.ones(4)
    objects = np.array([owner, None], dtype=object)
    samples = [(torch.from_numpy(owner), owner[:2], objects, torch.ones(1).to_sparse())]
    watched = weakref.ref(owner)
    (spent := SpentSamples()).keep(samples, MiB)
    del samples, owner, objects
    assert watched() is None
    assert spent.free()
