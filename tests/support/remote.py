"""Asks a loader's workers what their dataset looks like."""

import numpy as np
import torch

from shmloader import make_loader
from support import procfs
from support.data import as_is


class Remote(torch.utils.data.Dataset):
    """Each index is a line of Python, which the worker evaluates among the dataset's attributes."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getitem__(self, line):
        return eval(line, {"np": np, "torch": torch, "procfs": procfs, **vars(self)})


class Asker:
    """Has each worker of a persistent loader evaluate some lines, in an epoch of their own."""

    def __init__(self, dataset, method, workers=2, **options):
        self.lines, self.workers = [], workers
        self.loader = make_loader(
            dataset,
            None,
            sampler=self.lines,
            collate_fn=as_is,
            num_workers=workers,
            persistent_workers=True,
            multiprocessing_context=method,
            **options,
        )

    def each(self, line):
        self.lines[:] = [line] * self.workers
        return list(self.loader)

    def first(self, line):
        self.lines[:] = [line]
        return next(iter(self.loader))

    def after(self, write, line):
        """What the first worker answers after a write in the middle of an epoch."""
        self.lines[:] = ["0"] * (4 * self.workers) + [line]
        batches = iter(self.loader)
        next(batches)
        write()
        return list(batches)[-1]
