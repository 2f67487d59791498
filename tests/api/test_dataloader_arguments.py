"""Every DataLoader option gives the batches that stock gives."""

import copy
import gc
import inspect
import itertools
import multiprocessing
import pickle
import random
import threading
import typing
import warnings

import numpy as np
import pytest
import torch
from support.data import Items, KiB, Patterns, as_is, assert_same, pattern
from support.fresh import run_fresh
from support.procfs import in_segment
from torch.utils import data

import shmloader
from shmloader import RingContext, make_loader


def augmented(index):
    """Uses all three generators that a worker seeds."""
    return {
        "image": torch.rand(3, 32, 32) + index,
        "noise": np.random.rand(4),
        "coin": random.random(),
        "index": index,
        "name": f"sample {index}",
    }


class Stream(data.IterableDataset):
    """Its workers run out at different times."""

    def __iter__(self):
        worker = data.get_worker_info()
        for index in range(5 + 9 * worker.id if worker else 14):
            yield augmented(index)


class Batched(data.Dataset):
    def __len__(self):
        return 20

    def __getitems__(self, indices):
        return [augmented(-index) for index in indices]


def reseed(worker):
    np.random.seed(100 + worker)


def collate_twice(samples):
    return data.default_collate(samples), data.default_collate(samples[::-1])


MAP = Items(augmented, 37)
OPTIONS = {
    "defaults": lambda: {"batch_size": 1},
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "drop_last": lambda: {"drop_last": True},
    "sampler": lambda: {"sampler": data.WeightedRandomSampler(torch.rand(37), 50)},
    "distributed sampler": lambda: {"sampler": data.DistributedSampler(MAP, 3, 1)},
    "batch_sampler": lambda: {"batch_size": 1, "batch_sampler": [[3], [1, 2], [9, 9, 9]]},
    "tensor indices": lambda: {"batch_size": 1, "batch_sampler": torch.randperm(37).split(5)},
    "array indices": lambda: {"batch_size": 1, "batch_sampler": np.arange(36).reshape(6, 6)},
    "batch_size=None": lambda: {"batch_size": None},
    "collate as is": lambda: {"collate_fn": as_is},
    "collate calls default": lambda: {"collate_fn": collate_twice},
    "worker_init_fn": lambda: {"worker_init_fn": reseed},
    "persistent": lambda: {"persistent_workers": True, "shuffle": True},
    "prefetch 1": lambda: {"prefetch_factor": 1},
    "prefetch 7": lambda: {"prefetch_factor": 7},
    "timeout": lambda: {"timeout": 60},
    "no workers": lambda: {"num_workers": 0},
    "one worker": lambda: {"num_workers": 1},
    "five workers": lambda: {"num_workers": 5},
    "empty": lambda: {"dataset": Items(augmented, 0)},
    "__getitems__": lambda: {"dataset": Batched()},
    "iterable": lambda: {"dataset": Stream(), "num_workers": 3},
    "iterable unbatched": lambda: {"dataset": Stream(), "batch_size": None},
    "iterable drop_last": lambda: {"dataset": Stream(), "drop_last": True},
    "iterable persistent": lambda: {"dataset": Stream(), "persistent_workers": True},
}


def epochs(factory, options, count=2, **extra):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(1)
    loader = factory(**{"dataset": MAP, "batch_size": 4, "num_workers": 2, **options(), **extra})
    return [list(loader) for _ in range(count)], torch.rand(1)


@pytest.mark.parametrize("name", OPTIONS)
def test_same_batches_as_stock(name):
    expected = epochs(data.DataLoader, OPTIONS[name])
    assert_same(epochs(make_loader, OPTIONS[name]), expected)
    assert_same(epochs(make_loader, OPTIONS[name], ring_bytes="32KiB"), expected)


@pytest.mark.parametrize("name", ["persistent", "iterable persistent"])
def test_same_batches_under_each_start_method(name, start_method):
    got = epochs(make_loader, OPTIONS[name], multiprocessing_context=start_method)
    assert_same(got, epochs(data.DataLoader, OPTIONS[name]))


@pytest.mark.skipif(not hasattr(data.DataLoader([]), "in_order"), reason="needs torch 2.6")
def test_in_order_false_overtakes_a_slow_worker():
    release = multiprocessing.Event()

    def make(index):
        assert index > 0 or release.wait(60)
        return pattern(index, 64 * KiB), index

    seen = []
    for row, index in make_loader(Items(make, 20), None, num_workers=2, in_order=False):
        assert torch.equal(row, pattern(index, 64 * KiB))
        seen.append(index)
        release.set()
    assert seen[0] == 1
    assert sorted(seen) == list(range(20))


def test_an_exception_comes_in_its_turn_and_the_epoch_goes_on():
    def make(index):
        if index == 3:
            raise KeyError("no such sample")
        return index

    batches = iter(make_loader(Items(make, 6), None, num_workers=2))
    assert list(itertools.islice(batches, 3)) == [0, 1, 2]
    with pytest.raises(KeyError, match=r"(?s)worker process 1.*in make.*no such sample"):
        next(batches)
    assert list(batches) == [4, 5]


def test_an_exception_of_a_local_class_arrives_as_its_base():
    class Local(ValueError):
        pass

    def make(index):
        raise Local("bad sample")

    with pytest.raises(ValueError, match="Local: bad sample"):
        next(iter(make_loader(Items(make, 2), num_workers=1)))


def test_an_exception_in_worker_init_fn():
    with pytest.raises(ZeroDivisionError):
        next(iter(make_loader(MAP, num_workers=2, worker_init_fn=lambda worker: 1 / 0)))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("ring_bytes", [None, "64KiB"])
def test_a_whole_epoch_follows_an_early_break(persistent, ring_bytes):
    dataset = Patterns(40)
    loader = make_loader(
        dataset, 4, num_workers=2, persistent_workers=persistent, ring_bytes=ring_bytes
    )
    for stop in (0, 1, 5):
        for batch in itertools.islice(loader, stop):
            dataset.check(batch)
        dataset.check_epoch(loader)


def test_several_loaders_at_once_on_one_context():
    context = RingContext()
    datasets = [Patterns(24, size * KiB) for size in (1, 64, 256)]
    loaders = [
        data.DataLoader(dataset, 4, num_workers=2, multiprocessing_context=context)
        for dataset in datasets
    ]
    together = list(zip(*loaders, loaders[0], strict=True))
    for dataset, batches in zip([*datasets, datasets[0]], zip(*together, strict=True), strict=True):
        dataset.check_epoch(batches)


def test_workers_outlive_the_thread_that_started_them():
    dataset, made = Patterns(40), []
    thread = threading.Thread(
        target=lambda: made.append(iter(make_loader(dataset, 4, num_workers=2)))
    )
    thread.start()
    thread.join()
    dataset.check_epoch(made.pop())


def test_mixed_dtypes_collate_as_in_a_stock_worker():
    for size in (4, 1 << 20):
        dataset = [torch.ones(size, dtype=dtype) for dtype in (torch.float32, torch.float64) * 2]
        expected = list(data.DataLoader(dataset, 4, num_workers=1))
        assert_same(list(make_loader(dataset, 4, num_workers=1)), expected)


@pytest.mark.parametrize(
    "odd",
    [
        torch.rand(600, 600),
        torch.rand(600, 600).t(),
        torch.rand(700, 600)[3:603],
        torch.rand(1, 600).expand(600, 600),
        torch.rand(600, 600).share_memory_(),
        torch.rand(600, 600, dtype=torch.complex64).conj().imag,
    ],
    ids=["plain", "transposed", "offset", "expanded", "shared", "negative bit"],
)
def test_a_large_stack_is_what_torch_stack_gives(odd):
    samples = [torch.rand(600, 600), odd, torch.rand(600, 600), torch.rand(600, 600)]
    assert_same(list(make_loader(samples, 4, num_workers=1)), [torch.stack(samples)])


def test_a_large_stack_of_unequal_shapes_fails_as_in_torch():
    samples = [torch.rand(600, 900), torch.rand(900, 600)]
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(make_loader(samples, 2, num_workers=1))


LABEL = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def labels_in_a_profile(batches, path, **options):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options) as run:
        list(batches)
    return sum(event.name == LABEL for event in run.events())


def labels_in_a_profile_of_all_threads(batches, path):
    try:
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    except TypeError:
        pytest.skip("this torch cannot profile all threads")
    return labels_in_a_profile(batches, path, experimental_config=config)


def labels_in_an_execution_trace(batches, path):
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
    observer.start()
    list(batches)
    observer.unregister_callback()
    return path.read_text().count(LABEL)


@pytest.mark.parametrize(
    "labels",
    [labels_in_a_profile, labels_in_a_profile_of_all_threads, labels_in_an_execution_trace],
)
def test_each_kind_of_profiler_sees_each_next(labels, tmp_path):
    for transport in ("stock", "ring"):
        batches = iter(make_loader(range(5), num_workers=1, transport=transport))
        assert labels(batches, tmp_path / f"{transport}.json") == 6


class LongerThanItSays(data.IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter(range(2))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_warning_of_a_wrong_length_names_the_file_that_stocks_does(workers):
    with pytest.warns(UserWarning, match="was reported to be 1") as caught:
        for make in (data.DataLoader, make_loader):
            loader = make(LongerThanItSays(), num_workers=workers)
            assert len(loader) == 1
            list(iter(loader))
    stocks, ours = (it.filename for it in caught if "was reported" in str(it.message))
    assert ours == stocks


def test_a_length_that_is_asked_between_epochs_is_checked():
    loader = make_loader(LongerThanItSays(), num_workers=1, persistent_workers=True)
    assert len(list(iter(loader))) == 2 * len(loader)
    with pytest.warns(UserWarning, match="was reported to be 1"):
        list(iter(loader))


def iterate_in_compiled_code():
    @torch.compile(backend="eager")
    def step(batches):
        return next(batches) * 2

    @torch.compile(backend="eager")
    def epoch(loader):
        return [batch * 2 for batch in loader]

    warnings.simplefilter("error", UserWarning)
    for workers in (0, 1):
        batches = iter(loader := make_loader(torch.arange(4.0), 2, num_workers=workers))
        assert [step(batches).tolist(), step(batches).tolist()] == [[0, 2], [4, 6]]
        assert torch.cat(epoch(loader)).tolist() == [0, 2, 4, 6]
        # A stream that has given its length keeps torch's own `__next__`.
        assert len(stream := make_loader(LongerThanItSays(), num_workers=workers)) == 1
        assert step(iter(stream)).tolist() == [0]


def test_compiled_code_may_iterate_with_no_warning():
    run_fresh(iterate_in_compiled_code)


def test_the_parameters_are_dataloaders():
    ours = inspect.signature(make_loader).parameters
    theirs = inspect.signature(data.DataLoader.__init__).parameters
    shared = [name for name in theirs if name in ours]
    assert shared == list(ours)[: len(shared)] == list(theirs)[1:16]
    for name in shared:
        assert (ours[name].default, ours[name].kind) == (theirs[name].default, theirs[name].kind)
    assert ours["stall_warning"].default == 120
    assert typing.get_type_hints(make_loader)["batch_size"] == int | None


def test_what_a_newer_torch_adds_is_passed_on(monkeypatch):
    with pytest.raises(TypeError, match="batchsize"):
        make_loader(MAP, batchsize=4)
    original = data.DataLoader.__init__

    def newer(loader, *args, novelty=None, **kwargs):
        original(loader, *args, **kwargs)
        loader.novelty = novelty, args, kwargs

    monkeypatch.setattr(data.DataLoader, "__init__", newer)
    assert make_loader(MAP, 4, novelty=3, timeout=0).novelty == (3, (MAP, 4), {"timeout": 0})


@pytest.mark.parametrize(
    ("chosen", "settings"),
    [
        ({}, "ring_bytes=8192, stall_warning=5"),
        ({"ring_bytes": "16k"}, "ring_bytes=16384, stall_warning=5"),
        ({"stall_warning": 120.0}, "ring_bytes=8192, stall_warning=120.0"),
        ({"stall_warning": None}, "ring_bytes=8192, stall_warning=None"),
    ],
)
def test_a_given_setting_overrides_the_contexts(chosen, settings):
    context = RingContext("spawn", ring_bytes="8k", stall_warning=5)
    loader = make_loader(MAP, num_workers=1, multiprocessing_context=context, **chosen)
    assert repr(loader.multiprocessing_context) == f"RingContext('spawn', {settings})"
    assert (loader.multiprocessing_context is context) == (not chosen)


def test_positional_arguments_are_dataloaders():
    loader = make_loader(MAP, 4, False, None, None, 2)
    assert type(loader) is shmloader.RingLoader
    assert (loader.batch_size, loader.num_workers) == (4, 2)
    assert isinstance(loader.multiprocessing_context, RingContext)


def set_workers(loader, workers):
    """torch needs the two to agree, on stock as well."""
    loader.num_workers, loader.prefetch_factor = workers, 2 if workers else None


def rebuilt(loader):
    """As Lightning and Accelerate do."""
    names = ("batch_size", "num_workers", "prefetch_factor", "multiprocessing_context")
    return data.DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names})


@pytest.mark.parametrize("at_first", [0, 2])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c)), rebuilt])
@pytest.mark.needs("hole punching")
def test_the_ring_follows_later_changes_of_num_workers(at_first, clone):
    dataset = Patterns(8)
    loader = make_loader(dataset, 4, num_workers=at_first, ring_bytes="2MiB")
    shmloader.install(ring_bytes="8MiB")
    shmloader.uninstall()
    for workers in (2, 0, 1):
        set_workers(loader, workers)
        for each in (loader, clone(loader)):
            assert isinstance(each, data.DataLoader)
            assert [in_segment(rows) for rows, _ in each] == [workers > 0] * 2
            assert shmloader.stats(each).transport == ("ring" if workers else "stock")


@pytest.mark.needs("hole punching")
def test_setting_num_workers_alone_is_enough():
    loader, stock = make_loader(Patterns(8), 4), make_loader(MAP, transport="stock")
    for workers in (2, 0):
        loader.num_workers = stock.num_workers = workers
        for each in (loader, rebuilt(loader)):
            assert [in_segment(rows) for rows, _ in each] == [workers > 0] * 2
        assert stock.prefetch_factor is None


def contexts_after_unpickling(pickled):
    loader = pickle.loads(pickled)
    without_workers = loader.multiprocessing_context
    set_workers(loader, 2)
    return without_workers, type(loader.multiprocessing_context)


def test_the_ring_follows_num_workers_in_another_process():
    pickled = pickle.dumps(make_loader(range(4)))
    assert run_fresh(contexts_after_unpickling, pickled) == (None, RingContext)


def test_a_later_change_keeps_a_choice_of_stock():
    by_name, by_assignment = make_loader(MAP, transport="stock"), make_loader(MAP)
    by_assignment.multiprocessing_context = None
    for loader in (by_name, by_assignment):
        set_workers(loader, 2)
        assert loader.multiprocessing_context is None


def test_stock_is_the_plain_loader():
    assert make_loader(MAP, num_workers=2, transport="stock").multiprocessing_context is None


@pytest.mark.parametrize(
    "given", ["spawn", multiprocessing.get_context("spawn"), RingContext("spawn")]
)
def test_a_context_picks_the_start_method(given):
    for transport in ("ring", "stock"):
        loader = make_loader(MAP, num_workers=1, multiprocessing_context=given, transport=transport)
        assert loader.multiprocessing_context.get_start_method() == "spawn"
        assert shmloader.stats(loader).transport == transport


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_loader_in_use_can_be_copied(clone):
    dataset = Patterns(8)
    loader = make_loader(dataset, 4, num_workers=1, ring_bytes="2MiB")
    running = iter(loader)
    twin = clone(loader)
    dataset.check_epoch(twin)
    dataset.check_epoch(running)
    assert shmloader.stats(twin).segment_bytes == 2 << 20


def test_dropping_an_iterator_ends_its_workers_with_no_collection():
    gc.disable()
    try:
        batches = iter(make_loader(Patterns(40), 4, num_workers=2))
        next(batches)
        workers = list(batches._workers)
        del batches
        assert [worker.exitcode for worker in workers] == [0, 0]
    finally:
        gc.enable()


def test_the_context_makes_ordinary_processes_and_locks():
    context = RingContext("fork")
    value = context.Value("i", 0)
    process = context.Process(target=setattr, args=(value, "value", 7))
    process.start()
    process.join()
    assert value.value == 7
    with pytest.raises(TypeError, match="serves DataLoader workers"):
        context.Process(target=print, args=(context.Queue(),))
