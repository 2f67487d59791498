"""The batches of libraries that move themselves, on the fake device."""

import pytest
import torch
from support.data import KiB, assert_same, pattern
from support.fake_device import fake_device

from shmloader import make_loader

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def check(dataset, collate, tensors_of, describe):
    """Each tensor is right, and came by our stream. `describe` gives what else must be kept."""
    expected = list(make_loader(dataset, 4, collate_fn=collate))
    for workers in (0, 1):
        with fake_device() as fake:
            loader = make_loader(dataset, 4, collate_fn=collate, num_workers=workers, device="cpu")
            for got, right in zip(loader, expected, strict=True):
                fake.synchronize()
                assert (type(got), describe(got)) == (type(right), describe(right))
                assert_same(tensors_of(got), tensors_of(right))
                assert all(map(fake.holds, tensors_of(got)))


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

    # The fake's memory is the CPU's, and one that says it is on the CPU would not move.
    for collate in (lambda it: it, lambda it: it.consolidate().clear_device_()):
        check(table, collate, tensors_of, lambda it: (it.batch_size, it["split"]))
    check(
        list(table),
        tensordict.lazy_stack,
        lambda it: [tensor for row in it.tensordicts for tensor in tensors_of(row)],
        lambda it: it.batch_size,
    )
