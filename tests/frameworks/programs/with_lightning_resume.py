"""Unmodified Lightning saves and restores a SeededLoader. It starts rank 1 by running this file."""

import ctypes
import os
import signal
from pathlib import Path

import lightning
import pytest
import torch
from checks import run_checks
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from support.draws import Draws

import shmloader

SETTINGS = {"accelerator": "cpu", "max_epochs": 3, "logger": False, "enable_progress_bar": False}


def visit(index):
    if index == 5:
        raise OSError("image file is truncated")
    if index == 11 and not (mark := Path(f"crashed-{os.getppid()}")).exists():
        mark.touch()
        ctypes.string_at(0)


class Model(lightning.LightningModule):
    def __init__(self, workers, sigterm_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(9, 1, dtype=torch.float64)
        self.workers, self.sigterm_at, self.seen = workers, sigterm_at, []

    def train_dataloader(self):
        options = {"max_restarts": 1, "max_bad_samples": 1, "num_workers": self.workers}
        return shmloader.make_loader(Draws(24, visit=visit), 3, shuffle=True, seed=0, **options)

    def training_step(self, batch, number):
        self.seen.append(batch[0].tolist())
        if self.global_step == self.sigterm_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return (self.layer(batch[1]).flatten() - batch[0] / 24).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def fit(model, callback, checkpoint=None, **options):
    trainer = lightning.Trainer(
        callbacks=[callback], enable_model_summary=False, **SETTINGS, **options
    )
    trainer.fit(model, ckpt_path=checkpoint)
    return model


def nothing_saved():
    return ModelCheckpoint("unused", save_top_k=0)


def from_any_checkpoint():
    """At a step in an epoch, at its last step, and at its end, also where it is cut short."""
    for limit in (8, 3):
        for name, when in (("step", {"every_n_train_steps": 1}), ("epoch", {"every_n_epochs": 1})):
            folder, options = Path(f"{name}-{limit}"), {"limit_train_batches": limit}
            saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
            whole = fit(Model(2), saver, **options)
            for step in (limit, 2 * limit, *[limit + 2] * (name == "step")):
                rest = fit(Model(1), nothing_saved(), folder / f"step={step}.ckpt", **options)
                assert rest.seen == whole.seen[step:], (limit, name, step)
                assert torch.equal(rest.layer.weight, whole.layer.weight)


def sigterm_on_two_ranks():
    ddp = {"devices": 2, "strategy": "ddp"}
    whole = fit(Model(2), nothing_saved(), **ddp)
    with pytest.raises(SIGTERMException):
        fit(first := Model(1, sigterm_at=5), OnExceptionCheckpoint("."), **ddp)
    torch.distributed.barrier()
    rest = fit(Model(3), nothing_saved(), "on_exception.ckpt", **ddp)
    assert len(first.seen) == 6 and first.seen + rest.seen == whole.seen
    assert torch.equal(rest.layer.weight, whole.layer.weight)


if __name__ == "__main__":
    run_checks(*[from_any_checkpoint] * ("LOCAL_RANK" not in os.environ), sigterm_on_two_ranks)
