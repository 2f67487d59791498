"""`group=`, in one job of six ranks. Two run on each of a host, a second host that is pretended
by another boot id, and a container on the first host, which has a pid namespace of its own."""

import contextlib
import datetime
import multiprocessing
import os
import subprocess
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import procfs
from support.data import Items, KiB, pattern
from support.fresh import Fresh, wait_for
from support.hosts import with_mounts
from torch.utils.data import DataLoader

from shmloader import SharedCache, SharedList

pytestmark = pytest.mark.needs("/proc")

HOST, OTHER_HOST, CONTAINER = (0, 2), (1, 3), (4, 5)
MAKERS = [0, 1, 0, 1, 4, 4]


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


def records(rank, count, reads=None):
    class Local:
        maker = rank

    if reads is not None:
        reads.append(count)
    for number in range(count):
        yield Local(), pattern(number, 4 * KiB)


def failing(rank, error):
    yield bytes(2 << 20)
    if rank == 1:
        raise error


def decode(index):
    return dist.get_rank(), pattern(index, 4 * KiB)


def error_of(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__, str(error), str(error.__cause__)


def files():
    return {os.stat(path).st_ino for path in procfs.segment_files()}


def observe(rank, world):
    seen = {"reads": []}
    large = SharedList(records(rank, 300, seen["reads"]), group=world)
    seen["list files"] = files()
    with torch.inference_mode():
        small = SharedList(records(rank, 3, seen["reads"]), group=world)
    seen["makers"] = large[-1][0].maker, small[-1][0].maker

    cache = SharedCache(decode, "8MiB", group=world)
    list(DataLoader(Items(lambda _: cache(rank)[0], 1), num_workers=1))
    dist.barrier()
    seen["hit"] = cache(next(it for it in (HOST, OTHER_HOST, CONTAINER) if rank in it)[0])[0]
    dist.barrier()
    seen["info"] = tuple(cache.cache_info()[:3])

    seen["error"] = error_of(lambda: SharedList(failing(rank, KeyError("file")), group=world))
    seen["odd error"] = error_of(lambda: SharedList(failing(rank, Unpicklable()), group=world))
    seen["mismatch"] = error_of(lambda: SharedCache(abs if rank else len, 1, group=world))
    pair = dist.new_group([2, 5])
    seen["pair"] = error_of(lambda: seen.update(own=SharedList([rank], group=pair)[0]))
    return seen, large, cache


def be_rank(rank, folder):
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 6, rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen, large, cache = observe(rank, dist.group.WORLD)
    seen["warnings"] = [str(it.message) for it in caught if "shmloader:" in str(it.message)]
    dist.barrier()
    (folder / str(rank)).write_text(str(os.getpid()))
    if (maker := folder / str(MAKERS[rank])).name != str(rank):
        pid = wait_for(lambda: maker.exists() and maker.read_text())
        wait_for(lambda: not procfs.running(pid), 60)
        assert torch.equal(large[-1][1], pattern(299, 4 * KiB))
        seen["after its maker"] = cache(MAKERS[rank])[0]
    return seen


def run_ranks(ranks, folder):
    seen = {}
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("fork")))
            for _ in ranks
        ]
        jobs = [pool.submit(be_rank, rank, folder) for pool, rank in zip(pools, ranks, strict=True)]
        for rank, pool, job in zip(ranks, pools, jobs, strict=True):
            seen[rank] = job.result()
            pool.shutdown()
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank saw."""
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "boot_id").write_text("another host\n")
    other_host = with_mounts(f"mount --bind {folder}/boot_id /proc/sys/kernel/random/boot_id")
    container = [*with_mounts("true"), "unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("this host does not allow a pid namespace")
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        places = [
            stack.enter_context(Fresh(run_ranks, ranks, folder, wrapper=wrapper, env=env))
            for ranks, wrapper in {HOST: (), OTHER_HOST: other_host, CONTAINER: container}.items()
        ]
        seen = {rank: it for place in places for rank, it in place.result().items()}
    return [seen[rank] for rank in range(6)]


def test_one_rank_in_each_place_reads_the_iterable(ranks):
    assert [it["reads"] for it in ranks] == [[300, 3] * (n == m) for n, m in enumerate(MAKERS)]
    assert [it["makers"] for it in ranks] == [(maker, maker) for maker in MAKERS]


def test_the_ranks_in_one_place_hold_one_list(ranks):
    held = [it["list files"] for it in ranks]
    assert held == [held[maker] for maker in MAKERS]
    assert set(map(len, held)) == {1} and len(set().union(*held)) == 3


def test_a_rank_finds_what_another_ranks_worker_stored(ranks):
    assert [it["hit"] for it in ranks] == MAKERS
    assert {it["info"] for it in ranks} == {(2, 2, 2)}


def test_the_memory_outlives_the_rank_that_made_it(ranks):
    assert [it.get("after its maker") for it in ranks] == [None, None, 0, 1, None, 4]


def test_a_container_gives_one_warning_for_each_call_and_another_host_none(ranks):
    assert [len(it["warnings"]) for it in ranks] == [0, 0, 0, 0, 3, 1]
    assert "rank 4 cannot share a SharedList with the lower ranks" in ranks[4]["warnings"][0]
    assert "rank 4 cannot share the SharedCache of decode" in ranks[4]["warnings"][2]


def test_one_ranks_error_is_raised_on_all(ranks):
    assert {it["error"][:2] for it in ranks} == {("KeyError", "'file'")}
    assert "rank 1 could not make a SharedList" in ranks[0]["error"][2]
    assert "in failing" in ranks[0]["error"][2]
    kinds = [it["odd error"][0] for it in ranks]
    assert kinds == ["ShmLoaderError", "Unpicklable", *["ShmLoaderError"] * 4]
    assert all("holds a lock" in it["odd error"][1] for it in ranks)


def test_ranks_that_make_different_things_get_an_error(ranks):
    [(kind, text, _)] = {it["mismatch"] for it in ranks}
    assert kind == "ValueError" and "of len, but rank 1 the SharedCache of abs" in text


def test_a_smaller_group_involves_only_its_own_ranks(ranks):
    assert [it.get("own") for it in ranks] == [None, None, 2, None, None, 5]
    assert {ranks[rank]["pair"][0] for rank in (0, 1, 3, 4)} == {"TypeError"}
    assert "rank 5 cannot share" in ranks[5]["warnings"][0]
