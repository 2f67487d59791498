"""Programs that are right on stock only because of something that it happens to do.

Each takes the function that makes a loader, and a folder. It returns what it has seen.
"""

import concurrent.futures
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import hosts, procfs
from support.data import Items, KiB, MiB, as_is
from support.fresh import wait_for


class LazyCache:
    def __init__(self):
        self.cache, self.loads = torch.zeros(8, 1024), torch.zeros(8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if not self.loads[index]:
            self.cache[index] = index + 1
            self.loads[index] += 1
        return self.cache[index].sum()


def workers_fill_a_cache(make, folder):
    multiprocessing.set_forkserver_preload(["torch", __name__])
    seen = []
    for method, persistent in (("forkserver", False), ("forkserver", True), ("spawn", True)):
        dataset, options = LazyCache(), {"persistent_workers": persistent, "shuffle": True}
        loader = make(dataset, 1, num_workers=2, multiprocessing_context=method, **options)
        seen += [sorted(map(int, loader)) for _ in range(2)]
        seen += dataset.cache[:, 0].tolist(), dataset.loads.tolist()
    assert seen[-2:] == [list(range(1, 9)), [1] * 8]
    return seen


def a_worker_signals_itself(make, folder):
    def survive_ctrl_c(index):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return "interrupted"

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGINT):
        for send in (signal.raise_signal, lambda number: os.kill(os.getpid(), number)):
            dataset = Items(lambda _, send=send, number=number: send(number) or time.sleep(1), 1)
            with pytest.raises(RuntimeError, match="DataLoader worker"):
                list(make(dataset, None, num_workers=1))
    return list(make(Items(survive_ctrl_c, 1), None, num_workers=1))


RECORD = 16 * KiB


def workers_read_on_in_one_file(make, folder):
    path, lock = folder / "records", multiprocessing.Lock()
    path.write_bytes(b"".join(bytes([index]) * RECORD for index in range(64)))

    def start_over_at_the_end(file):
        with lock:
            return file.read(RECORD) or (file.seek(0), file.read(RECORD))[1]

    def skip_one(file):
        with lock:
            file.seek(RECORD, os.SEEK_CUR)
            return file.read(RECORD)

    def records(read, count, buffering=0):
        with open(path, "rb", buffering=buffering) as file:
            loader = make(Items(lambda _: read(file)[0], count // 2), None, num_workers=4)
            return sorted([*loader, *loader])

    fd = os.open(path, os.O_RDONLY)
    seen = [
        records(lambda file: file.read(RECORD), 64),
        records(lambda file: file.read(RECORD), 64, buffering=4096),
        records(lambda _: os.read(fd, RECORD), 64),
        records(start_over_at_the_end, 192),
        records(start_over_at_the_end, 192, buffering=4096),
        records(skip_one, 32),
    ]
    assert seen[0] == list(range(64))
    return seen


class Rows:
    def __init__(self, path):
        self.rows = np.load(path, mmap_mode="r")

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return int(self.rows[index].max())


def a_mapped_file_is_saved_again(make, folder):
    multiprocessing.set_forkserver_preload(["torch", __name__])
    np.save(path := folder / "rows.npy", np.ones((16, MiB), np.uint8))
    batches = iter(make(Rows(path), None, num_workers=1, multiprocessing_context="forkserver"))
    first = next(batches)
    np.save(path, np.full((2, MiB), 7, np.uint8))
    return [first, *batches]


def a_collate_pads_into_empty(make, folder):
    def pad(empty, length):
        batch = empty(12 * MiB)
        batch[:length] = 1
        return batch

    lengths = [12 * MiB // n for n in range(1, 13)]
    seen = []
    for empty in (torch.empty, lambda size: np.empty(size, np.float32)):
        loader = make(lengths, None, num_workers=1, collate_fn=lambda n, e=empty: pad(e, n))
        seen.append([int((batch != 0).sum()) for batch in loader])
    assert seen == [lengths] * 2
    return seen


def workers_save_from_a_thread_pool(make, folder):
    """The last worker needs over 5 seconds, which stock gives it while it waits for the first."""
    pools = {}

    def save(index):
        time.sleep(4 + 2.5 * index)
        (folder / f"saved-{index}").touch()

    def load(index):
        pools.setdefault(index, concurrent.futures.ThreadPoolExecutor()).submit(save, index)
        return index

    list(make(Items(load, 2), None, num_workers=2))
    return sorted(path.name for path in folder.iterdir())


def a_worker_saves_at_sigterm(make, folder):
    def save_and_exit(*_):
        (folder / "saved").touch()
        os._exit(0)

    def load(index):
        signal.signal(signal.SIGTERM, save_and_exit)
        (folder / "loading").touch()
        time.sleep(1000)

    batches = iter(make(Items(load, 1), None, num_workers=1))
    wait_for((folder / "loading").exists)
    del batches
    return wait_for((folder / "saved").exists)


def numpy_integers_as_settings(make, folder):
    numbers = {"num_workers": np.int64(2), "prefetch_factor": np.int64(4), "timeout": np.int32(60)}
    return [batch.tolist() for batch in make(range(8), 2, **numbers)]


def many_loaders_with_few_descriptors(make, folder):
    hosts.limit("NOFILE", 256)
    before = procfs.footprint()["descriptors"]
    loaders = [make(range(8), None, num_workers=4, persistent_workers=True) for _ in range(12)]
    seen = [list(loader) for loader in loaders]
    assert procfs.footprint()["descriptors"] - before <= 12 * (2 + 4 * 4)
    return seen


def a_used_loader_in_a_forked_child(make, folder):
    loader = make(range(8), None, shuffle=True, num_workers=2, persistent_workers=True)
    seen = [list(loader)]
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.Process(target=lambda: theirs.send([list(loader), list(loader)]))
    child.start()
    assert ours.poll(60)
    seen += ours.recv()
    child.join()
    return [*seen, list(loader), child.exitcode]


def threads_share_an_iterator(make, folder):
    sys.setswitchinterval(1e-6)
    batches = iter(make(Items(lambda index: time.sleep(0) or index, 5000), None))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return sorted(index for part in pool.map(list, [batches] * 4) for index in part)


def the_queues_are_watched(make, folder):
    batches = iter(make(range(4), None, num_workers=1, prefetch_factor=4))
    results, [tasks] = batches._data_queue, batches._index_queues
    wait_for(lambda: results.qsize() == 4 and not results.empty())
    seen = [tasks.qsize(), tasks.empty(), results.full(), next(batches), results.qsize()]
    return [*seen, [next(batches) for _ in range(3)], results.qsize(), results.empty()]


def as_a_list(value):
    return list, (value.tolist(),)


def reducers_of_the_programs_own(make, folder):
    ForkingPickler.register(torch.Tensor, as_a_list)
    ForkingPickler.register(np.ndarray, as_a_list)
    arrays = make([np.arange(9000)], None, collate_fn=as_is, num_workers=1)
    return list(make([torch.ones(2)] * 4, 2, num_workers=1)), list(arrays)


def a_cache_of_empty_masks(make, folder):
    masks = []

    def load(index):
        for _ in range(3):
            np.ones(8 * MiB, np.uint8)
        masks.append(np.zeros(16 * MiB, np.uint8))
        masks[-1][index] = 1
        return procfs.status("RssAnon") * KiB

    sizes = list(make(Items(load, 40), None, num_workers=1))
    return sizes[-1] - sizes[0] < 100 * MiB


def the_collector_is_turned_off(make, folder):
    kept = []

    def load(index):
        kept.extend([number] for number in range(100_000))
        time.sleep(0.02)
        return gc.isenabled()

    gc.disable()
    return set(make(Items(load, 20), None, num_workers=1))


def warnings_are_errors(make, folder):
    def load(index):
        return next(iter([0] * (index < 2)))

    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return list(make(Items(load, 4), None, num_workers=1))


def a_worker_waits_for_its_helper(make, folder):
    def load(index):
        helper = threading.Thread(target=threading.Event().wait, args=(8.5,))
        helper.start()
        helper.join()
        return index

    warnings.filterwarnings("error", "shmloader")
    return list(make(Items(load, 1), None, num_workers=1))


PROGRAMS = [
    workers_fill_a_cache,
    a_worker_signals_itself,
    workers_read_on_in_one_file,
    a_mapped_file_is_saved_again,
    a_collate_pads_into_empty,
    workers_save_from_a_thread_pool,
    a_worker_saves_at_sigterm,
    numpy_integers_as_settings,
    many_loaders_with_few_descriptors,
    a_used_loader_in_a_forked_child,
    threads_share_an_iterator,
    the_queues_are_watched,
    reducers_of_the_programs_own,
    a_cache_of_empty_masks,
    the_collector_is_turned_off,
    warnings_are_errors,
    a_worker_waits_for_its_helper,
]
