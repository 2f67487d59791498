"""These need a GPU."""

import pytest
import torch
from support.data import Items, MiB, Patterns

from shmloader import make_loader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("ring_bytes", [None, "1MiB"])
def test_non_blocking_copies_behind_a_busy_stream(pin_memory, ring_bytes):
    dataset = Patterns(128, MiB)
    loader = make_loader(dataset, 4, num_workers=2, pin_memory=pin_memory, ring_bytes=ring_bytes)
    work, copies = torch.rand(4096, 4096, device="cuda"), []
    for batch in loader:
        assert batch[0].is_pinned() == pin_memory
        work @ work  # Each copy runs after its source has been dropped.
        copies.append([tensor.to("cuda", non_blocking=True) for tensor in batch])
    torch.cuda.synchronize()
    dataset.check_epoch([tensor.cpu() for tensor in batch] for batch in copies)


def on_the_gpu(index):
    return torch.full((1000,), index, device="cuda")


def test_cuda_tensors_take_torchs_own_route():
    loader = make_loader(
        Items(on_the_gpu, 8),
        2,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
    seen = [(batch.is_cuda, batch[:, -1].tolist()) for batch in loader]
    assert seen == [(True, [index, index + 1]) for index in range(0, 8, 2)]
