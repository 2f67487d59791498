"""Lightning's `log_dict` takes the scalars of a window as they are."""

import csv

import lightning
import torch
from checks import Regression, run_checks
from lightning.pytorch.loggers import CSVLogger

import shmloader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(Regression.FEATURES, 1)
        self.window, self.logged = None, []

    def training_step(self, batch, number):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def on_train_epoch_end(self):
        self.window = shmloader.stats(self.trainer.train_dataloader, since=self.window)
        self.log_dict(self.window.scalars())
        self.logged.append(self.window.scalars())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def each_epoch_logs_its_own_window():
    logger = CSVLogger("logs")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=3,
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := Model(), shmloader.make_loader(Regression(), 4, num_workers=2))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["steps"]) for row in rows] == [8, 8, 8], rows
    for row, scalars in zip(rows, model.logged, strict=True):
        assert 0 < scalars["wait_fraction"] < 1
        torch.testing.assert_close(
            {name: float(row[name]) for name in scalars}, scalars, rtol=1e-6, atol=0
        )


if __name__ == "__main__":
    run_checks(each_epoch_logs_its_own_window)
