"""install() and uninstall()."""

import copy
import multiprocessing
import pickle

import pytest
import torch
from support.data import Items, MiB, Patterns, assert_same
from support.fresh import run_fresh
from support.procfs import in_segment
from torch.utils.data import DataLoader, dataloader

import shmloader
from shmloader import RingContext

DATASET = Patterns(16)


@pytest.fixture(autouse=True)
def uninstall():
    yield
    shmloader.uninstall()


def plain(**options):
    return DataLoader(DATASET, **{"batch_size": 4, "num_workers": 1} | options)


def transport_of(batches):
    """Runs an epoch, and goes by where the batches lie rather than by what stats() says."""
    places = set()
    for batch in batches:
        DATASET.check(batch)
        places.add("ring" if in_segment(batch[0]) else "stock")
    (place,) = places
    return place


def test_loaders_made_before_and_after_use_the_ring():
    before = plain()
    assert transport_of(before) == "stock"
    shmloader.install()
    for loader in (before, plain()):
        assert transport_of(loader) == "ring"
        assert shmloader.stats(loader).batches == 4


def test_order_and_seeds_are_those_of_stock():
    def epoch():
        torch.manual_seed(5)
        dataset = Items(lambda index: (index, torch.rand(3)), 16)
        return list(DataLoader(dataset, 4, shuffle=True, num_workers=2))

    expected = epoch()
    shmloader.install()
    assert_same(epoch(), expected)


def test_uninstall_restores_torch_however_often_either_was_called():
    iterator = type(iter(plain()))
    originals = dict(vars(DataLoader)), dict(vars(iterator))
    shmloader.uninstall()
    for _ in range(2):
        shmloader.install()
        shmloader.install()
        assert transport_of(loader := plain()) == "ring"
        shmloader.uninstall()
        assert (dict(vars(DataLoader)), dict(vars(iterator))) == originals
        assert loader.multiprocessing_context is None
        assert transport_of(loader) == "stock"


def classes_after_each_use():
    def classes():
        owners = (
            DataLoader,
            dataloader._MultiProcessingDataLoaderIter,
            dataloader._BaseDataLoaderIter,
        )
        return [{k: v for k, v in vars(it).items() if k != "__slotnames__"} for it in owners]

    before = classes()
    for options in ({}, {"num_workers": "auto"}, {"device": "cpu", "transport": "stock"}):
        DATASET.check_epoch(
            pickle.loads(pickle.dumps(shmloader.make_loader(DATASET, 4, **options)))
        )
    DATASET.check_epoch(plain(multiprocessing_context=RingContext(device="cpu")))
    return classes() == before


def test_nothing_but_install_patches_torch():
    assert run_fresh(classes_after_each_use)


def uninstall_under_a_later_wrapper():
    cls, calls = dataloader._MultiProcessingDataLoaderIter, []
    shmloader.install()
    ours = cls.__init__
    cls.__init__ = lambda *args: calls.append(ours(*args))
    shmloader.uninstall()
    transports = [transport_of(plain())]
    shmloader.install()
    return [*transports, transport_of(plain())], len(calls)


def test_uninstall_leaves_a_later_librarys_wrapper():
    assert run_fresh(uninstall_under_a_later_wrapper) == (["stock", "ring"], 2)


def test_a_context_moves_batches_with_the_ring_turned_off(monkeypatch):
    monkeypatch.setenv("SHMLOADER_TRANSPORT", "stock")
    loader = plain(multiprocessing_context=RingContext(device="meta"), persistent_workers=True)
    assert [batch[0].is_meta for _ in range(2) for batch in loader] == [True] * 8


def test_running_workers_keep_their_transport():
    on_stock, on_ring = plain(persistent_workers=True), plain(persistent_workers=True)
    assert transport_of(on_stock) == "stock"
    shmloader.install()
    assert transport_of(on_stock) == shmloader.stats(on_stock).transport == "stock"
    assert transport_of(on_ring) == "ring"
    shmloader.uninstall()
    assert transport_of(on_ring) == shmloader.stats(on_ring).transport == "ring"
    assert shmloader.stats(on_ring).batches == 8


def test_a_second_call_replaces_the_settings():
    loader = plain()
    for mebibytes in (8, 16):
        shmloader.install(ring_bytes=f"{mebibytes}MiB")
        assert transport_of(loader) == "ring"
        assert shmloader.stats(loader).segment_bytes == mebibytes * MiB


@pytest.mark.parametrize(
    "options", [{"ring_bytes": "lots"}, {"stall_warning": -1}, {"start_method": "thread"}]
)
def test_a_bad_setting_installs_nothing(options):
    with pytest.raises(ValueError, match=next(iter(options)).replace("_", ".")):
        shmloader.install(**options)
    assert plain().multiprocessing_context is None


def test_a_loaders_own_start_method_is_kept(start_method):
    shmloader.install("spawn")
    for given in (start_method, multiprocessing.get_context(start_method)):
        context = plain(multiprocessing_context=given).multiprocessing_context
        assert (type(context), context.get_start_method()) == (RingContext, start_method)
    assert plain().multiprocessing_context.get_start_method() == "spawn"


def test_a_loaders_own_ring_context_is_kept():
    shmloader.install(ring_bytes="16MiB")
    loader = plain(multiprocessing_context=RingContext(ring_bytes="8MiB"))
    assert transport_of(loader) == "ring"
    assert shmloader.stats(loader).segment_bytes == 8 * MiB


def test_a_context_of_another_kind_is_left_alone():
    class Custom(multiprocessing.context.ForkContext):
        pass

    shmloader.install()
    loader = plain(multiprocessing_context=Custom())
    assert transport_of(loader) == shmloader.stats(loader).transport == "stock"


def test_stock_asked_for_by_name_stays_stock():
    shmloader.install()
    loader = shmloader.make_loader(DATASET, 4, num_workers=1, transport="stock")
    assert transport_of(loader) == shmloader.stats(loader).transport == "stock"


def test_a_loader_without_workers_gets_no_context():
    shmloader.install()
    loader = plain(num_workers=0)
    assert loader.multiprocessing_context is None
    DATASET.check_epoch(loader)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_loader_can_be_copied(clone):
    shmloader.install()
    assert transport_of(loader := plain()) == "ring"
    assert transport_of(twin := clone(loader)) == "ring"
    assert shmloader.stats(twin).batches == shmloader.stats(loader).batches == 4


class LookAlike:
    """Has what torch's iterator asks of a loader, but is no DataLoader."""

    def __init__(self):
        self.model = plain()

    def __getattr__(self, name):
        return getattr(self.model, name)


class WithAttribute(LookAlike):
    multiprocessing_context = None


class WithReadOnlyProperty(LookAlike):
    @property
    def multiprocessing_context(self):
        return multiprocessing


@pytest.mark.parametrize("kind", [WithAttribute, WithReadOnlyProperty])
def test_a_look_alike_that_borrows_torchs_iterator(kind):
    iterator, loader = type(iter(plain())), kind()
    own = loader.multiprocessing_context
    shmloader.install()
    assert transport_of(iterator(loader)) == transport_of(iterator(loader)) == "ring"
    assert shmloader.stats(loader).batches == 8
    shmloader.uninstall()
    assert loader.multiprocessing_context is own
    assert transport_of(iterator(loader)) == "stock"


def test_an_iterator_of_the_programs_own_class_keeps_its_methods():
    class Scaling(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
        def _get_data(self):
            number, batch = super()._get_data()
            return number, batch * 10

    class Loader(DataLoader):
        def _get_iterator(self):
            return Scaling(loader=self)

    shmloader.install()
    try:
        assert list(loader := Loader(range(3), None, num_workers=1)) == [0, 10, 20]
        assert shmloader.stats(loader).steps == 3
    finally:
        shmloader.uninstall()
