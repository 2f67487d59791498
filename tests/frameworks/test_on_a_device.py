"""The batches of libraries that move themselves, on the fake device."""

import functools

import pytest
import torch
from support.data import KiB, as_is, assert_same, pattern
from support.fake_device import fake_device
from torch.overrides import TorchFunctionMode

from shmloader import make_loader

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class AlreadyThere(TorchFunctionMode):
    """Lets the fake have another name than "cpu": `to` leaves its tensors alone."""

    def __init__(self, fake):
        super().__init__()
        self.fake = fake

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and type(args[0]) is torch.Tensor and self.fake.holds(args[0]):
            return args[0]
        return func(*args, **kwargs or {})


def check(dataset, collate, tensors_of, describe, device="cpu"):
    """Each tensor is right, and came by our stream. `describe` gives what else must be kept."""
    make = functools.partial(make_loader, dataset, 4, collate_fn=collate)
    for workers in (0, 1):
        with fake_device() as fake:
            with AlreadyThere(fake):
                batches = list(make(num_workers=workers, device=device))
            fake.synchronize()
        for got, right in zip(batches, make(), strict=True):
            assert (type(got), describe(got)) == (type(right), describe(right))
            assert_same(tensors_of(got), tensors_of(right))
            assert all(map(fake.holds, tensors_of(got)))
    return batches


def test_pyg():
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Batch, Data, HeteroData

    def graph(index, edges=lambda it: it):
        edge_index = edges(torch.tensor([[0, 1, 1], [1, 0, 2]]))
        return Data(pattern(index, 96 * KiB).view(3, -1), edge_index, name=f"graph {index}")

    check(
        [graph(index) for index in range(8)],
        Batch.from_data_list,
        lambda it: [it.x, it.edge_index, it.batch, it.ptr],
        lambda it: (it.name, it.num_graphs, it[1].edge_index.tolist()),
    )
    check(
        [graph(index, lambda it: EdgeIndex(it, sparse_size=(3, 3))) for index in range(8)],
        Batch.from_data_list,
        lambda it: [it.x, it.edge_index.as_tensor()],
        lambda it: (type(it.edge_index), it.edge_index.sparse_size()),
    )
    check(
        [HeteroData(user={"x": pattern(index, KiB).view(2, -1)}) for index in range(8)],
        Batch.from_data_list,
        lambda it: [it["user"].x, it["user"].batch],
        lambda it: it.node_types,
    )


def test_tensordict():
    import tensordict

    pixels = torch.stack([pattern(index, 64 * KiB) for index in range(8)])
    table = tensordict.TensorDict(
        {"pixels": pixels, "nested": {"index": torch.arange(8)}, "split": "train"}, batch_size=[8]
    )

    def tensors_of(batch):
        return [batch["pixels"], batch["nested", "index"]]

    def rows_tensors(batch):
        return [tensor for row in batch.tensordicts for tensor in tensors_of(row)]

    # A TensorDict skips its tensors when it is sent to the CPU.
    on_meta = functools.partial(check, describe=lambda it: it.batch_size, device="meta")
    for collate in (as_is, tensordict.TensorDict.consolidate):
        for batch in on_meta(table, collate, tensors_of):
            assert (batch.device.type, batch["split"]) == ("meta", "train")
    on_meta(list(table), tensordict.lazy_stack, rows_tensors)
