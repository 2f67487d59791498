"""Lightning on one process and on two. It starts the second by running this file again."""

import os
import sys

import lightning
import torch
from checks import Regression, assert_carried, run_checks
from torch.utils.data import DataLoader

import shmloader

make = {"make_loader": shmloader.make_loader, "unmodified": DataLoader}[sys.argv[1]]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(Regression.FEATURES, 1)
        self.trained, self.validated = [], []

    def training_step(self, batch, number):
        self.trained += Regression().check(batch)
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch, number):
        self.validated += Regression().check(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Subclass(DataLoader):
    """Lightning rebuilds one of these from the attributes that are named like its arguments."""

    def __init__(self, dataset, label, **options):
        super().__init__(dataset, **options)
        self.label = label


def fit(train, validation, **options):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, barebones=True, num_sanity_val_steps=0, **options
    )
    trainer.fit(model := Model(), train, validation)
    return trainer, model


def loaders(workers):
    own = {"multiprocessing_context": shmloader.RingContext()}
    own = own if workers and make is not DataLoader else {}
    return (
        make(Regression(), batch_size=4, num_workers=workers, persistent_workers=workers > 0),
        Subclass(Regression(), "validation", batch_size=8, num_workers=workers, **own),
    )


def one_process():
    train, validation = loaders(2)
    _, model = fit(train, validation, devices=1)
    assert model.trained == model.validated == 2 * list(range(32))
    assert torch.equal(model.layer.weight, fit(*loaders(0), devices=1)[1].layer.weight)
    assert_carried(train, 16, zero_copy=16)
    assert_carried(validation, 8, zero_copy=8)


def two_processes():
    train, validation = loaders(2)
    trainer, model = fit(train, validation, devices=2, strategy="ddp")
    assert trainer.world_size == 2
    assert model.validated == 2 * list(range(trainer.global_rank, 32, 2))
    trained = model.all_gather(torch.tensor(model.trained))
    assert sorted(trained.flatten().tolist()) == sorted(2 * list(range(32)))

    # Both were rebuilt around a DistributedSampler. The copy and the original each answer.
    assert trainer.train_dataloader is not train
    assert trainer.val_dataloaders is not validation
    assert trainer.val_dataloaders.label == "validation"
    assert_carried(trainer.train_dataloader, 8, zero_copy=8)
    assert_carried(trainer.val_dataloaders, 4, zero_copy=4)
    assert_carried(train, 8)
    assert_carried(validation, 4)

    _, expected = fit(*loaders(0), devices=2, strategy="ddp")
    assert model.trained == expected.trained
    assert torch.equal(model.layer.weight, expected.layer.weight)


def fabric():
    loader = lightning.Fabric(accelerator="cpu", devices=1).setup_dataloaders(loaders(2)[0])
    assert [i for batch in loader for i in Regression().check(batch)] == list(range(32))
    assert_carried(loader, 8, zero_copy=8)


if __name__ == "__main__":
    alone = () if "LOCAL_RANK" in os.environ else (one_process, fabric)
    run_checks(*alone, two_processes)
