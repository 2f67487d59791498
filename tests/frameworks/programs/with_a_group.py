"""One of two ranks that share a list and a cache. With the argument `lightning`, it starts both."""

import sys

import torch
import torch.distributed as dist
from checks import Regression, run_checks
from torch.utils.data import DistributedSampler

import shmloader

EPOCHS = 3


class Shared(Regression):
    def __init__(self):
        self.has_read = False
        self.records = shmloader.SharedList(self.read(), group=dist.group.WORLD)
        self.load = shmloader.SharedCache(self.decode, "64MiB", group=dist.group.WORLD)

    def read(self):
        self.has_read = True
        for index in range(len(self)):
            yield {"index": index, "notes": bytes(1 << 16)}

    def decode(self, index):
        return super().__getitem__(index)

    def __getitem__(self, index):
        return self.load(self.records[index]["index"])

    def assert_each_sample_was_decoded_once(self):
        dist.barrier()
        assert self.has_read == (dist.get_rank() == 0)
        assert self.load.cache_info()[:3] == ((EPOCHS - 1) * 32, 32, 32), self.load.cache_info()


def under_torchrun():
    dist.init_process_group("gloo")
    dataset = Shared()
    sampler = DistributedSampler(dataset)
    loader = shmloader.make_loader(dataset, 4, sampler=sampler, num_workers=2)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        assert [index for batch in loader for index in Regression().check(batch)] == list(sampler)
        dist.barrier()
    dataset.assert_each_sample_was_decoded_once()
    dist.destroy_process_group()


def under_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(Regression.FEATURES, 1)

        def setup(self, stage):
            self.dataset = Shared()

        def train_dataloader(self):
            return shmloader.make_loader(self.dataset, 4, shuffle=True, num_workers=2)

        def training_step(self, batch, number):
            Regression().check(batch)
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    lightning.Trainer(max_epochs=EPOCHS, **options).fit(model := Model())
    model.dataset.assert_each_sample_was_decoded_once()


if __name__ == "__main__":
    run_checks(under_lightning if sys.argv[1:] == ["lightning"] else under_torchrun)
