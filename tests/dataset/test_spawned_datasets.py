"""What a dataset looks like in a worker that did not fork."""

import gc
import io
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import hosts
from support.data import MiB, assert_same
from support.fresh import environment, run_fresh
from support.remote import Asker, Remote

from shmloader import make_loader

needs_the_swap = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a storage"
)


class Tagged(torch.Tensor):
    pass


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(model):
    model(torch.rand(8, 3)).square().sum().backward()
    torch.optim.Adam(model.parameters(), fused=True).step()
    model[0].bias.data.add_(1)


def check_writes_are_seen_everywhere(method):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    scratch, loaded, once_lent = torch.zeros(1000), saved_and_loaded(torch.zeros(9)), torch.zeros(3)
    once_lent[0].numpy()
    other_split = loaded[5:]
    borrowed = torch.from_numpy(np.zeros(9))
    live = {
        "plain": torch.zeros(3),
        "shared": torch.zeros(3).share_memory_(),
        "split": loaded[:5],
        "once lent": once_lent,
        "borrowed": borrowed[2:],
        "subclass": torch.zeros(3).as_subclass(Tagged),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "sparse": torch.sparse_coo_tensor([[0, 2]], torch.from_numpy(np.ones(2)), (3,)),
    }
    counter = multiprocessing.get_context(method).Value("i", 0)
    dataset = Remote(model=model, scratch=scratch, alias=scratch[10:], live=live, counter=counter)
    ask = Asker(dataset, method)
    assert_same(ask.each("live"), [live] * 2)

    train(model)
    assert_same(ask.each("dict(model.state_dict())"), [dict(model.state_dict())] * 2)
    dense = [tensor._values() if tensor.is_sparse else tensor for tensor in live.values()]
    assert_same(ask.after(lambda: [tensor.add_(3) for tensor in dense], "live"), live)

    ask.first("scratch[10].add_(5), setattr(counter, 'value', 8)")
    assert (scratch[10], counter.value, ask.each("int(alias[0])")) == (5, 8, [5, 5])
    scratch.data.zero_()
    assert ask.each("int(alias[0])") == [0, 0]
    assert not other_split.any()
    return True


def hide_the_swap():
    """As in the versions of torch that lack it."""
    torch.UntypedStorage._swap_data_ptr_ = None


def without_the_swap(check, *args):
    hide_the_swap()
    return check(*args)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_every_write_reaches_the_trainer_and_the_workers(method):
    check_writes_are_seen_everywhere(method)


def test_writes_are_seen_everywhere_in_a_torch_that_cannot_swap():
    assert run_fresh(without_the_swap, check_writes_are_seen_everywhere, "forkserver")


def test_values_arrive_and_what_cannot_move_is_brought_up_to_date_each_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr("shmloader._dataset.segment._WORKERS_TO_SHARE_ARRAYS", 2)
    table = np.arange(40_000.0).reshape(200, 200)
    kinds = {
        "transposed": torch.rand(3, 4).t(),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Linear(2, 2).weight,
        "sparse": torch.eye(3).to_sparse(),
        "arrays": [table, table.T, table[::2], table.astype("U5"), np.zeros(9999), np.arange(3)],
    }
    mapped = torch.from_file(str(tmp_path / "file"), shared=True, size=4)
    moved_away = torch.zeros(4096)
    copied = [mapped, moved_away]
    dataset = Remote(kinds=kinds, copied=copied, table=table, replaced=torch.ones(MiB))
    ask = Asker(dataset, "spawn")
    assert_same(ask.each("kinds"), [kinds] * 2)

    array = moved_away.numpy()
    moved_away.add_(9).share_memory_().zero_()
    # A torch that cannot swap had shared the tensor already, so the array follows it there.
    assert array.sum() == (9 * 4096 if hasattr(torch.UntypedStorage, "_swap_data_ptr_") else 0)
    mapped[0] = moved_away[0] = 1
    for tensor in copied:
        tensor.data[1] = 2
    assert ask.each("[tensor[:3].tolist() for tensor in copied]") == [[[1, 2, 0]] * 2] * 2
    assert np.fromfile(tmp_path / "file", np.float32).tolist() == [1, 2, 0, 0]

    dataset.replaced = None
    assert ask.each("int(replaced.sum())") == [MiB] * 2

    ask.first("table.fill(-1)")
    table[0, 1] = 5
    assert (ask.each("table[0, 1]"), table[0, 2]) == ([-1, 1], 2)


def lent_tensors_move():
    """The tensors are so large that freeing one unmaps it."""
    tensors = [torch.ones(10 * MiB), torch.from_numpy(np.ones(10 * MiB, np.float32))]
    tensors += [
        torch.ones(10 * MiB),
        torch.from_numpy(np.ones(4)),
        torch.from_numpy(np.ones(8))[:4],
    ]
    arrays = [tensors[0].numpy(), tensors[1][:4].numpy(), np.from_dlpack(tensors[2])]
    # Neither of these can be told from the tensor that numpy() gives an array.
    aliases = tensors[3].detach(), tensors[4][:2]
    gc.freeze()
    ask = Asker(Remote(tensors=tensors), "forkserver", workers=1)
    seen = ask.after(lambda: [t.add_(1) for t in tensors], "[int(t[0]) for t in tensors]")
    return seen + [int(t[0]) for t in aliases], [int(array[0]) for array in arrays]


@needs_the_swap
def test_a_lent_tensor_is_shared_live_and_its_array_stays_valid():
    assert run_fresh(lent_tensors_move) == ([2] * 7, [1] * 3)


def copies_follow(method, count):
    tensors = [torch.zeros(MiB // count) for _ in range(count)]
    ask = Asker(Remote(tensors=tensors), method, workers=1)
    ask.first("0")
    for tensor in tensors:
        tensor.data.add_(1)
    return ask.first("sum(int(t.sum()) for t in tensors)"), any(t.is_shared() for t in tensors)


def copies_follow_with_few_descriptors():
    hosts.limit("NOFILE", 128)
    return copies_follow("spawn", 128)


@pytest.mark.parametrize(
    ("call", "dev_shm"),
    [
        pytest.param((copies_follow, "spawn", 1), "size=1m", marks=pytest.mark.needs("memfd")),
        ((copies_follow, "forkserver", 256), None),
        ((copies_follow_with_few_descriptors,), None),
    ],
    ids=["small /dev/shm", "too many for a forkserver", "few descriptors"],
)
def test_a_torch_that_cannot_swap_copies_where_stock_fails(call, dev_shm):
    wrapper = hosts.with_dev_shm(dev_shm) if dev_shm else ()
    assert run_fresh(without_the_swap, *call, wrapper=wrapper) == (MiB, False)


@pytest.mark.filterwarnings("ignore:Got pickle error")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_unpicklable_dataset_fails_at_once():
    with pytest.raises(Exception, match=r"cannot pickle '_thread\.lock'"):
        iter(make_loader([threading.Lock()], num_workers=2, multiprocessing_context="spawn"))
    assert not multiprocessing.active_children()


def test_a_script_with_no_main_guard_and_a_large_dataset_does_not_hang(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import shmloader\n"
        "list(shmloader.make_loader(list(range(10**6)), 10**5, num_workers=1,"
        " multiprocessing_context='spawn'))\n"
    )
    done = subprocess.run(
        [sys.executable, script], env=environment(), capture_output=True, text=True, timeout=90
    )
    message = done.stderr.rpartition("WorkerDiedError")[2]
    assert "exited with code 1 during start-up" in message
    assert "__main__" in message
