"""Each private name of torch and multiprocessing that we use still means what we expect."""

import ast
import copyreg
import inspect
import re
import time
from contextlib import nullcontext
from multiprocessing import forkserver, spawn
from pathlib import Path

import pytest
import torch
from support.pinning import pretend_accelerator
from torch.utils.data import DataLoader, _utils, dataloader

import shmloader
from shmloader._compat import collate, lookup, messages, mp, quick_next, tensors, worker_loop
from shmloader._compat import iterator as iterators


class Tagged(torch.Tensor):
    pass


def test_a_missing_name_fails_with_the_torch_version():
    expected = f"torch {re.escape(torch.__version__)}, which lacks torch._utils.gone"
    with pytest.raises(shmloader.ShmLoaderError, match=expected):
        lookup.need("torch._utils", "gone")


def test_no_other_module_reaches_into_torch():
    for path in Path(shmloader.__file__).parent.rglob("*.py"):
        if path.parent.name != "_compat":
            assert not re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*", path.read_text()), path


def test_the_worker_loop_calls_what_we_hook():
    source = inspect.getsource(_utils.worker._worker_loop)
    assert "signal_handling._set_worker_signal_handlers()" in source
    assert "ManagerWatchdog()" in source
    assert "watchdog.is_alive()" in source
    assert "_DatasetKind.create_fetcher(" in source
    assert f"{messages.EndOfIterable.__name__}(" in source
    # Without this, every collate output would look kept, and be copied.
    assert re.search(r"data_queue.put\(\(idx, data\)\)\s+del data", source)


def test_exception_wrapper():
    wrapper = messages.ExceptionWrapper((ValueError, ValueError("text"), None), "somewhere")
    wrapper.exc_type = OSError
    with pytest.raises(OSError, match=r"(?s)somewhere.*ValueError: text"):
        wrapper.reraise()


def test_tensor_collate_is_still_a_stack_into_new_shared():
    source = inspect.getsource(collate.collate_tensors)
    assert "._new_shared(" in source
    assert "return torch.stack(batch, 0, out=out)" in source
    assert collate._collate_fn_map[torch.Tensor] is collate.collate_tensors
    assert collate._new_shared(8, device="cpu").is_shared()


def test_int_collate_is_still_torch_tensor():
    collate_ints = collate._collate_fn_map[int]
    assert inspect.getsource(collate_ints).endswith("    return torch.tensor(batch)\n")


def test_default_collate_still_looks_up_the_walk_that_we_replace():
    call = "return collate(batch, collate_fn_map=default_collate_fn_map)"
    assert call in inspect.getsource(_utils.collate.default_collate)
    assert collate._collate_fn_map.keys() <= collate._TYPES_THAT_TORCH_COLLATES


def test_a_walk_that_nests_a_batch_otherwise_than_torch_is_not_used(monkeypatch):
    monkeypatch.setattr(_utils.collate, "collate", collate.collate_walk)  # So that it is put back.
    monkeypatch.setitem(collate._collate_fn_map, torch.Tensor, collate.collate_tensors)
    in_loop = collate.replace_default_collate(lambda _, batch, torchs: tuple(torchs(batch)), print)
    assert in_loop is collate.default_collate
    assert _utils.collate.collate is collate.collate_walk


def test_the_loop_passes_a_collated_batch_to_the_queue_and_to_nothing_else():
    """Once this passes on a later torch, raise the bound in IS_TESTED_TORCH."""
    loop, fetchers = inspect.getsource(_utils.worker._worker_loop), inspect.getsource(_utils.fetch)
    names = [n for n in ast.walk(ast.parse(loop)) if isinstance(n, ast.Name) and n.id == "data"]
    statements = {line.partition("#")[0].strip() for line in loop.splitlines()}
    assert fetchers.count(".collate_fn(") == fetchers.count("return self.collate_fn(data)\n")
    assert {"data = fetcher.fetch(index)", "data_queue.put((idx, data))"} <= statements
    assert sum(isinstance(name.ctx, ast.Load) for name in names) == 1
    assert worker_loop.loop_only_sends(_utils.worker._worker_loop)


def test_torchs_next_only_counts_a_batch_and_checks_a_streams_length():
    """This too must pass before the bound in IS_TESTED_TORCH is raised."""
    uses = {
        *("torch", "autograd", "profiler", "record_function", "_profile_name", "_sampler_iter"),
        *("_reset", "_next_data", "_num_yielded", "_dataset_kind", "_DatasetKind", "Iterable"),
        *("_IterableDataset_len_called", "_dataset", "_num_workers", "warnings", "warn", "format"),
    }
    assert set(dataloader._BaseDataLoaderIter.__next__.__code__.co_names) <= uses
    assert quick_next.suits(iter(DataLoader(range(2))))


def test_a_fetcher_that_does_more_with_a_batch_is_noticed(monkeypatch):
    assert worker_loop._fetches_as_we_do()
    usual = worker_loop._MapFetcher.fetch
    monkeypatch.setattr(worker_loop._MapFetcher, "fetch", lambda *args: [usual(*args)])
    assert not worker_loop._fetches_as_we_do()


def test_what_we_assume_of_this_pythons_forkserver(monkeypatch):
    monkeypatch.setattr(spawn, "get_preparation_data", lambda _: {"init_main_from_path": "a.py"})
    monkeypatch.setitem(vars(forkserver._forkserver), "_preload_modules", ["__main__"])
    source = inspect.getsource(forkserver)
    assert mp.forkserver_preloads() == ("init_main_from_path" in source)
    assert hasattr(forkserver, "atexit") == ("_run_exitfuncs" in source)


def test_the_reducers_are_multiprocessings_own():
    assert mp.REDUCERS[torch.Tensor] is torch.multiprocessing.reductions.reduce_tensor
    assert mp.COPYREG_REDUCERS is copyreg.dispatch_table


@pytest.mark.skipif(not tensors.CAN_COUNT_HOLDERS, reason="this torch cannot count them")
def test_holders_rise_with_each_way_to_a_tensors_memory():
    for hold in (torch.Tensor.detach, torch.Tensor.untyped_storage, torch.to_dlpack):
        tensor = torch.ones(4)
        alone = tensors.holders(tensor)
        held = hold(tensor)
        assert tensors.holders(tensor) != alone
        del held
        assert tensors.holders(tensor) == alone


def test_which_storages_are_live_shared(tmp_path):
    (tmp_path / "file").write_bytes(bytes(8))
    mapped = torch.UntypedStorage.from_file(str(tmp_path / "file"), True, 8)
    storages = [torch.UntypedStorage(8), torch.UntypedStorage(8).share_memory_(), mapped]
    assert list(map(tensors.is_live_shared, storages)) == [False, True, False]


def test_a_storage_keeps_its_python_object():
    tensor = torch.ones(4)
    tensor.untyped_storage().mark = 1
    assert tensor[1:].untyped_storage().mark == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16])
def test_a_subclass_reduces_as_expected(dtype):
    tagged = torch.zeros(4, 4, dtype=dtype)[1:, 2].as_subclass(Tagged)
    _, (rebuild, subclass, (base, _), _) = tensors.with_plain_base(
        tagged.__reduce_ex__(4), dtype, print
    )
    assert (rebuild, subclass, type(base)) == (print, Tagged, torch.Tensor)
    assert (base.data_ptr(), base.shape, base.stride()) == (tagged.data_ptr(), (3,), (4,))


def test_the_iterator_is_found_and_intercepted(monkeypatch):
    pretend_accelerator(monkeypatch.setattr)
    loader = shmloader.make_loader(
        range(4),
        num_workers=2,
        prefetch_factor=3,
        timeout=50,
        persistent_workers=True,
        pin_memory=True,
    )
    iterator = iter(loader)
    with pytest.raises(ValueError, match="Cannot find worker information"):
        iterators.remove_worker_pids(id(iterator))
    found = iterators.LoaderIterator(iterator, loader)
    assert found.arguments() == iterators.LoaderArguments(2, 3, persistent=True, pins=True)
    assert found.timeout == 50
    assert found.results() is iterator._data_queue
    assert iterator._pin_memory_thread.is_alive()
    assert iterators.kept_iterator(loader) is iterator


def test_a_tool_that_patches_the_iterator_is_heard(monkeypatch):
    batches = iter(shmloader.make_loader(range(4), None, num_workers=1))
    original = dataloader._BaseDataLoaderIter.__next__
    monkeypatch.setattr(dataloader._BaseDataLoaderIter, "__next__", lambda it: -original(it))
    assert (list(batches), batches._num_yielded) == ([0, -1, -2, -3], 4)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tool_that_replaces_record_function_gets_each_label(monkeypatch, workers):
    earlier, labels = iter(shmloader.make_loader(range(2), num_workers=workers)), []
    monkeypatch.setattr(
        torch.autograd.profiler, "record_function", lambda it: nullcontext(labels.append(it))
    )
    later = iter(shmloader.make_loader(range(2), num_workers=workers))
    assert len([*earlier, *later]) == 4
    assert labels == [later._profile_name] * 6


class ByName(shmloader.RingContext):
    """As a torch that passes the worker loop's arguments by name."""

    def Process(self, target, args):
        return super().Process(
            target=target, kwargs=inspect.signature(target).bind(*args).arguments
        )


class Stalling(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 1
        time.sleep(100)


def test_the_loops_arguments_may_come_by_name():
    context = ByName(sample_timeout=0.3)
    batches = iter(DataLoader(Stalling(), num_workers=1, multiprocessing_context=context))
    with pytest.raises(shmloader.WorkerDiedError, match=r"sample_timeout .* an iterable dataset"):
        list(batches)
