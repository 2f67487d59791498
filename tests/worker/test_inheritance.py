"""What a forked worker inherits from the trainer, and must not suffer from."""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import tempfile
import threading
import time
import warnings
import weakref
import zipfile

import pytest
from support.data import Items
from support.faults import Faults
from torch.utils.data import IterableDataset

from shmloader import make_loader

RECORD = 16384


@pytest.fixture
def records(tmp_path):
    path = tmp_path / "records"
    path.write_bytes(b"".join(bytes([index]) * RECORD for index in range(200)))
    return path


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.needs("/proc")
def test_workers_do_not_move_each_others_offset(records, is_deleted, tmp_path):
    faults = Faults(tmp_path, {50: ["kill"]})

    def read(index):
        file.seek(faults.at(index) * RECORD)
        time.sleep(0.0002)
        return set(file.read(RECORD))

    with open(os.open(records, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        if is_deleted:
            records.unlink()
        loader = make_loader(Items(read, 200), None, num_workers=3, max_restarts=1)
        assert list(loader) == [{index} for index in range(200)]
        assert file.tell() == os.lseek(file.fileno(), 0, os.SEEK_CUR) == 0


@contextlib.contextmanager
def seek_in_a_zip(path):
    with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
        for index in range(200):
            archive.writestr(str(index), bytes([index]) * RECORD)
    with zipfile.ZipFile(path.with_suffix(".zip")) as archive:
        yield lambda index: archive.read(str(index))


@contextlib.contextmanager
def seek_after_reading_it_all(path):
    """Each sample begins with a seek to 0, which the first one makes from the end of the file."""
    with open(path, "rb") as file:
        file.read()
        yield lambda index: (file.seek(0), file.read(9), file.seek(index * RECORD), file.read(99))[
            3
        ]


@contextlib.contextmanager
def seek_in_text(path):
    path.write_text("".join(chr(65 + index % 26) * 9 + f"{index:03}\n" for index in range(200)))
    with open(path) as file:
        file.readline()
        yield lambda index: bytes([(file.seek(13 * index), int(file.readline()[9:]))[1]])


@contextlib.contextmanager
def seek_a_descriptor(path, seek=None):
    with open(path, "rb", buffering=0) as file:

        def read(index):
            (seek or os.lseek)(file.fileno(), index * RECORD, os.SEEK_SET)
            time.sleep(0.0002)
            return os.read(file.fileno(), RECORD)

        os.set_inheritable(file.fileno(), bool(seek))  # As a C library leaves it.
        yield read


def seek_in_c(path):
    return seek_a_descriptor(path, ctypes.CDLL(None).lseek)


@pytest.mark.parametrize(
    "reader", [seek_in_a_zip, seek_after_reading_it_all, seek_in_text, seek_a_descriptor, seek_in_c]
)
@pytest.mark.needs("/proc")
def test_each_way_to_seek_gives_a_worker_its_own_offset(reader, records):
    with reader(records) as read:
        loader = make_loader(Items(lambda index: set(read(index)), 200), None, num_workers=4)
        assert [*loader, *loader] == [{index} for index in range(200)] * 2


def test_locked_and_writable_files_and_a_streams_are_left_alone(records):
    class Stream(IterableDataset):
        def __iter__(self):
            yield plain.seek(7)

    with contextlib.ExitStack() as stack:
        locked, writable, plain = (
            stack.enter_context(open(records, mode, buffering=0)) for mode in ("rb", "r+b", "rb")
        )
        fcntl.flock(locked, fcntl.LOCK_SH)
        list(make_loader(Items(lambda _: locked.seek(7) + writable.seek(7), 1), num_workers=1))
        list(make_loader(Stream(), num_workers=1))
        assert [file.tell() for file in (locked, writable, plain)] == [7, 7, 7]


class Cycle:
    def __init__(self, held=None):
        self.itself, self.held = self, held


@pytest.mark.parametrize("turn_off", [gc.disable, lambda: gc.set_threshold(0)])
@pytest.mark.needs("a count of private memory")
def test_a_worker_collects_its_own_garbage_once_it_piles_up_and_never_the_trainers(turn_off):
    def load(index):
        cycles.append(weakref.ref(Cycle(b"x" * (4 << 20))))
        time.sleep(0.01)
        return gc.isenabled() and gc.get_threshold()[0] > 0, cycles[0]() is None

    thresholds, cycles = gc.get_threshold(), []
    try:
        turn_off()
        folder = Cycle(tempfile.TemporaryDirectory()).held.name
        seen = list(make_loader(Items(load, 100), None, num_workers=1))
        assert (seen[8], seen[-1]) == ([False, False], [True, True])
        assert os.path.exists(folder)
    finally:
        gc.enable()
        gc.set_threshold(*thresholds)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            gc.collect()


def test_a_workers_signal_does_not_wake_the_trainers_event_loop():
    reader, writer = os.pipe2(os.O_NONBLOCK)
    handler = signal.signal(signal.SIGUSR1, lambda *_: None)
    usual = signal.set_wakeup_fd(writer)
    try:
        list(
            make_loader(Items(lambda _: signal.raise_signal(signal.SIGUSR1) or 0, 1), num_workers=1)
        )
        os.write(writer, b"\0")
        assert signal.SIGUSR1 not in os.read(reader, 100)
    finally:
        signal.set_wakeup_fd(usual)
        signal.signal(signal.SIGUSR1, handler)
        os.close(reader), os.close(writer)


@pytest.mark.needs("/proc")
def test_a_worker_that_waits_for_a_lock_of_the_trainers_is_reported_and_a_sleeper_is_not():
    lock = threading.Lock()

    def take_the_lock(index):
        if index == 0:
            threading.Event().wait(100)
        with lock:
            return index

    with lock:
        batches = iter(make_loader(Items(take_the_lock, 2), num_workers=2, timeout=60))
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning) as raised:
        warnings.filterwarnings("error", "shmloader")
        next(batches)
    for worker in batches._workers:
        worker.kill()
    assert "worker 1 has not answered since it was forked" in str(raised.value)
    assert "in take_the_lock" in str(raised.value) and '"spawn"' in str(raised.value)
