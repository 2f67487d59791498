"""Each private name of torch's storages that we use still means what we take it to mean."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shmloader._compat import storages as private


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions may lack the swap")
def test_a_swap_moves_every_view_and_keeps_the_storages_object():
    assert private.can_swap()
    tensor, memory = torch.zeros(8, dtype=torch.uint8), bytearray(range(8))
    view = tensor[4:]
    tensor.untyped_storage().note = "kept"
    other = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    private.swap_memory(tensor.untyped_storage(), other)
    assert (view.tolist(), other.tolist()) == ([4, 5, 6, 7], [0] * 8)
    assert view.untyped_storage().note == "kept"
    assert not view.untyped_storage().resizable()


def test_a_weak_reference_lasts_as_long_as_any_tensor():
    tensor = torch.zeros(3)
    reference = StorageWeakRef(tensor.untyped_storage())
    assert reference == StorageWeakRef(tensor[1:].untyped_storage())
    assert private.storage_of(reference).data_ptr() == tensor.data_ptr()
    del tensor
    assert private.storage_of(reference) is None


@pytest.mark.parametrize("as_early_cpu_build", [False, True])
def test_tensor_count(as_early_cpu_build, monkeypatch):
    if as_early_cpu_build:
        monkeypatch.delattr(torch._C, "_storage_Use_Count", raising=False)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.4.1"))
    tensors = [torch.zeros(3)]
    storage = tensors[0].untyped_storage()
    tensors.append(tensors[0].detach())
    assert private.tensor_count(storage) == 2
    tensors.clear()
    assert private.tensor_count(storage) == 0


def test_the_sign_bit_flips_in_place():
    negated = torch.tensor([1 + 2j]).conj().imag
    plain = private.without_sign_bit(negated)
    assert (plain.item(), plain.is_neg(), plain.data_ptr()) == (2, False, negated.data_ptr())
    assert private.without_sign_bit(plain).item() == -2


def is_lent(tensor, *known):
    storage = tensor.untyped_storage()
    del tensor
    return bool(private.possibly_lent([storage], known))


@pytest.mark.parametrize("make", [torch.zeros, lambda size: torch.from_numpy(np.zeros(size))])
@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.asarray, lambda t: t[2:].numpy()[1:]])
def test_a_storage_is_lent_while_the_array_lives(make, lend):
    whole = make(8)
    known, unknown = whole[:4], whole[4:]
    array = lend(known)
    assert is_lent(whole, known)
    del array
    assert not is_lent(unknown, known)


def test_a_detached_tensor_in_a_checkpoint_is_not_taken_for_an_arrays():
    weight = torch.nn.Parameter(torch.from_numpy(np.zeros(8)))
    checkpoint = {"weight": weight.detach(), "copies": [weight.data]}
    assert not is_lent(weight, weight)
    checkpoint["array"] = checkpoint["weight"].numpy()
    assert is_lent(weight, weight)


@pytest.mark.skipif(not private.can_swap(), reason="only a swap can keep memory under an export")
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t._base, lambda t: t[1:], torch.detach])
def test_a_storage_is_exported_while_the_array_lives(part):
    known, _unknown = torch.zeros(8).split(4)
    array = np.from_dlpack(part(known))
    assert private.possibly_exported([known.untyped_storage()], [known])
    del array
    assert not private.possibly_exported([known.untyped_storage()], [known])


def test_a_parameter_in_a_graph_is_not_taken_for_an_export():
    weight = torch.nn.Parameter(torch.zeros(8))
    _kept = weight.square().sum(), weight.detach()
    assert not private.possibly_exported([weight.untyped_storage()], [weight])


def test_the_search_for_tensors_does_not_break_another_threads_tuple():
    known = torch.zeros(8)
    _array = known.numpy()
    searched = threading.Event()

    def build_tuples():
        while not searched.is_set():
            tuple(number for number in range(1000))

    with ThreadPoolExecutor() as pool:
        building = pool.submit(build_tuples)
        try:
            assert all(is_lent(known, known) for _ in range(3))
        finally:
            searched.set()
        building.result()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", private._SPARSE_PARTS)
def test_a_sparse_tensor_accounts_for_its_parts(layout):
    blocks = (2, 2) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    sparse = torch.eye(4).to_sparse(layout=layout, blocksize=blocks)
    for part in private._SPARSE_PARTS[layout]:
        array = getattr(sparse, part)().numpy()
        storage = getattr(sparse, part)().untyped_storage()
        assert private.possibly_lent([storage], [sparse])
        del array
        assert not private.possibly_lent([storage], [sparse])
