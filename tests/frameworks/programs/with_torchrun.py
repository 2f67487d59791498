"""One rank of DistributedDataParallel, under `shmloader run torchrun`."""

import torch
import torch.distributed as dist
from checks import Regression, assert_carried, run_checks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import shmloader


def train(make, **options):
    dataset = Regression()
    sampler = DistributedSampler(dataset, seed=3)
    loader = make(dataset, batch_size=4, sampler=sampler, **options)
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(dataset.FEATURES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        seen = []
        for batch in loader:
            seen += dataset.check(batch)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
            optimizer.step()
        assert seen == list(sampler)
        of_each_rank = [None, None]
        dist.all_gather_object(of_each_rank, seen)
        assert sorted(of_each_rank[0] + of_each_rank[1]) == list(range(len(dataset)))
    return loader, model.module.weight.detach()


def trains_as_without_workers():
    _, expected = train(DataLoader)
    for make, persistent in ((DataLoader, False), (shmloader.make_loader, True)):
        loader, weight = train(make, num_workers=2, persistent_workers=persistent)
        assert torch.equal(weight, expected)
        assert_carried(loader, 8, zero_copy=8)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_checks(trains_as_without_workers)
    dist.barrier()
    dist.destroy_process_group()
