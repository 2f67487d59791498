"""ring_bytes and the other settings of our own."""

import multiprocessing
import os

import numpy as np
import pytest
from support import procfs
from support.data import MiB, Patterns

import shmloader
from shmloader import RingContext, SegmentError, make_loader
from shmloader._os.linux.memory import host_memory
from shmloader._sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        (4096, 4096),
        (np.int64(7), 7),
        (2e9, 2 * 10**9),
        ("1048576", MiB),
        ("1_000", 1000),
        ("512MiB", 512 * MiB),
        ("512Mi", 512 * MiB),
        ("2g", 2 << 30),
        ("1.5 GB", 1_500_000_000),
        ("1.5\N{NO-BREAK SPACE}gib", 3 << 29),
        (" .5k\n", 512),
        ("64 kB", 64_000),
        ("100 bytes", 100),
        ("1T", 1 << 40),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed, "ring_bytes") == size


@pytest.mark.parametrize(
    "bad",
    [
        *(0, -1, 1.5, True, float("nan"), float("inf"), b"1g", [1]),
        *("", "MiB", "0", "1.5", "-1g", "1,5 GB", "12 parsecs", "1e3", "1gg", "1 2"),
    ],
)
def test_a_malformed_ring_bytes(bad):
    with pytest.raises(ValueError, match=r"ring_bytes must be .*512MiB"):
        make_loader([1], ring_bytes=bad)


def test_sizes_as_people_read_them():
    sizes = [0, 1023, 1024, 3 << 29, 1 << 50]
    assert list(map(format_size, sizes)) == [
        *("0 bytes", "1023 bytes", "1 KiB", "1.5 GiB", "1024 TiB")
    ]


@pytest.mark.parametrize("bad", [0, -1, "60", True, float("nan")])
def test_a_malformed_stall_warning(bad):
    with pytest.raises(ValueError, match="stall_warning"):
        RingContext(stall_warning=bad)


def test_an_unknown_transport_or_start_method():
    with pytest.raises(ValueError, match="'ring' or 'stock', but got 'rnig'"):
        make_loader([1], transport="rnig")
    with pytest.raises(ValueError, match="'thread'"):
        RingContext("thread")


def refusal(ring_bytes, workers):
    started = multiprocessing.Event()
    loader = make_loader(
        [1], num_workers=workers, ring_bytes=ring_bytes, worker_init_fn=lambda _: started.set()
    )
    with pytest.raises(SegmentError, match="Lower ring_bytes, or leave it unset") as raised:
        iter(loader)
    assert not multiprocessing.active_children()
    assert not started.is_set()
    return str(raised.value)


@pytest.mark.needs("/proc")
def test_more_than_the_host_has():
    message = refusal("900TiB", 1)
    assert "cannot allocate 900 TiB for worker 0's ring" in message
    assert " leaves " in message


def test_no_worker_starts_unless_all_can():
    assert "each of 64 workers" in refusal(host_memory().headroom().size // 32, 64)


@pytest.mark.needs("/proc")
def test_other_ranks_count(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "128")
    assert "for 128 ranks" in refusal(host_memory().headroom().size // 64, 1)


def test_a_given_size_is_committed_at_once_and_never_grows():
    inherited = {os.stat(file).st_ino for file in procfs.segment_files()}
    dataset = Patterns(24, MiB)
    loader = make_loader(dataset, 4, num_workers=2, ring_bytes="6MiB", persistent_workers=True)
    batches = iter(loader)
    mappings = [it for p in batches._workers for it in procfs.segment_files(p.pid)]
    files = [
        it
        for number, it in {os.stat(it).st_ino: it for it in mappings}.items()
        if number not in inherited
    ]
    assert procfs.allocated_bytes(files) == 12 * MiB
    dataset.check_epoch(list(batches))
    assert procfs.allocated_bytes(files) == 12 * MiB


def test_the_public_surface():
    assert [name for name in dir(shmloader) if not name.startswith("_")] == shmloader.__all__
    for error in (SegmentError, shmloader.SerializationError, shmloader.WorkerDiedError):
        assert error.__mro__[1:3] == (shmloader.ShmLoaderError, RuntimeError)
