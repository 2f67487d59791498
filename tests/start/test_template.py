"""Spawned workers come from a template process, and cannot tell."""

import ctypes
import importlib
import json
import multiprocessing.resource_tracker
import os
import random
import resource
import select
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from support import hosts, procfs
from support.data import Items, Patterns
from support.fresh import Fresh, environment, run_fresh, wait_for
from torch.utils.data import DataLoader

from shmloader import WorkerDiedError, make_loader

pytestmark = pytest.mark.needs("the template")

METHODS = ["spawn", "forkserver"]
DRAWN_AT_IMPORT = random.random(), np.random.rand(), torch.rand(1).item()
loads = []


def loader_of(dataset, method="spawn", make=make_loader, **options):
    return make(dataset, None, **{"num_workers": 1, "multiprocessing_context": method} | options)


def parent(_):
    return os.getppid()


def template_of(dataset=None, method="spawn"):
    """The pid of the process that started a worker."""
    [pid] = loader_of(dataset or Items(parent, 1), method)
    return pid


class Changing:
    def __init__(self):
        self.epoch, self.table = 0, torch.zeros(4)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        loads.append(index)
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        state = self.epoch, self.table[index].item(), len(loads)
        return state, draws, (os.getppid(), DRAWN_AT_IMPORT, multiprocessing.get_start_method())


def three_epochs(method, make):
    torch.manual_seed(5)
    loader, epochs = loader_of(Changing(), method, make, num_workers=2), []
    for loader.dataset.epoch in range(3):
        loader.dataset.table += 1
        epochs += loader
    return [sample[:2] for sample in epochs], [sample[2] for sample in epochs], os.getpid()


@pytest.mark.parametrize("method", METHODS)
def test_each_epoch_has_the_dataset_of_the_moment_stocks_seeds_and_no_old_state(method):
    expected, *_ = run_fresh(three_epochs, "fork", DataLoader)
    got, origins, trainer = run_fresh(three_epochs, method, make_loader)
    assert got == expected
    [(template, default)] = {(pid, default) for pid, _, default in origins}
    assert template != trainer and default == method
    for generator in range(3):
        assert len({drawn[generator] for _, drawn, _ in origins}) == 6


def surroundings(_):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    os.write(2, b"written\n")
    return repr(
        [
            (os.environ.get("LATE"), getenv(b"NATIVE"), os.getcwd(), sys.path[-1], os.umask(0)),
            (resource.getrlimit(resource.RLIMIT_NOFILE), os.sched_getaffinity(0), os.nice(0)),
            (os.fstat(2).st_ino, signal.getsignal(signal.SIGUSR1)),
        ]
    )


def after_each_change(folder):
    def redirect():
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)

    loader = loader_of(Items(surroundings, 1))
    list(loader)
    for changes in (
        [lambda: os.environ.update(LATE="1")],
        [lambda: os.putenv("NATIVE", "2")],
        [
            lambda: hosts.limit("NOFILE", 500),
            lambda: os.chdir(folder),
            lambda: sys.path.append("x"),
        ],
        [lambda: os.umask(0o27), lambda: os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})],
        [redirect, lambda: os.nice(1), lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN)],
    ):
        for change in changes:
            change()
        assert list(loader) == [surroundings_here()]
    return True


def surroundings_here():
    os.umask(mask := os.umask(0))
    try:
        return surroundings(0)
    finally:
        os.umask(mask)


@pytest.mark.slow
def test_a_worker_inherits_what_the_trainer_has_now(tmp_path):
    assert run_fresh(after_each_change, tmp_path)


class Talkative:
    """Uses each kind of thing that multiprocessing lets a dataset hold."""

    def __init__(self, context, connection=None):
        self.count, self.lock = context.Value("i", 0), context.Lock()
        self.queue, self.shared = context.SimpleQueue(), torch.zeros(1).share_memory_()
        self.connection = connection

    def __len__(self):
        return 1

    def __getitem__(self, index):
        with self.lock:
            self.count.value += 1
            self.shared += 1
        self.queue.put("by queue")
        if self.connection:
            self.connection.sendall(b"by socket")
        return os.getppid()


def talk():
    ours, theirs = socket.socketpair()
    dataset = Talkative(multiprocessing.get_context("spawn"))
    parents = [template_of(dataset)]
    dataset.connection = theirs
    parents.append(template_of(dataset))
    assert (dataset.count.value, dataset.shared.item(), ours.recv(99)) == (2, 2, b"by socket")
    assert [dataset.queue.get(), dataset.queue.get()] == ["by queue"] * 2
    return [pid == os.getpid() for pid in parents]


def test_shared_objects_work_and_a_dataset_with_a_socket_is_spawned():
    assert run_fresh(talk) == [False, True]


def without_sockets(method):
    hosts.deny(*hosts.SOCKETS)
    dataset = Patterns(8)
    dataset.check_epoch(make_loader(dataset, 2, num_workers=2, multiprocessing_context=method))
    return template_of(method=method) != os.getpid()


@pytest.mark.parametrize("method", METHODS)
def test_no_socket_is_needed(method):
    assert run_fresh(without_sockets, method)


def is_spawned_directly():
    return template_of() == os.getpid()


def test_without_proc_workers_are_spawned():
    wrapper = hosts.with_mounts("mount -t tmpfs tmpfs /proc/$$/fd")
    assert run_fresh(is_spawned_directly, wrapper=wrapper)


def kill_the_template():
    dataset = Items(parent, 50)
    batches = iter(loader_of(dataset))
    os.kill(first := next(batches), signal.SIGKILL)
    assert len(list(batches)) == 49
    return first, template_of(), os.getpid()


def test_an_epoch_survives_the_template_and_the_next_gets_a_new_one():
    assert len(set(run_fresh(kill_the_template))) == 3


def crash(index):
    os.abort() if index else os._exit(7)


@pytest.mark.parametrize(("index", "cause"), [(0, "exited with code 7"), (1, "killed by SIGABRT")])
def test_a_death_has_its_cause(index, cause):
    with pytest.raises(WorkerDiedError, match=cause):
        list(loader_of(Items(crash, 2), sampler=[index]))


def idle_template(ballast, then):
    kept = torch.ones(ballast, dtype=torch.uint8)
    print("template", template := template_of())
    if then == "wait":
        signal.pause()
    elif then == "expire":
        return wait_for(lambda: not procfs.running(template)) and template_of() != template
    elif then == "pause":
        time.sleep(3)
        return template_of() == template and bool(kept[-1])


@pytest.mark.slow
def test_an_idle_template_ends():
    assert run_fresh(idle_template, 1, "expire")


@pytest.mark.slow
def test_an_idle_template_stays_if_it_is_small_beside_the_trainer():
    ballast = 12 * run_fresh(procfs.status, "RssAnon") * 1024
    if procfs.available_bytes() < 3 * ballast:
        pytest.skip("this host has too little memory")
    assert run_fresh(idle_template, ballast, "pause")


def leaves_before_its_time():
    template = template_of()
    return wait_for(lambda: not procfs.running(template), timeout=1.5)


def test_an_idle_template_yields_to_a_memory_limit(tmp_path):
    # The limit shows only in the trainer's own /proc folder, so pretend on the whole host.
    (tmp_path / "meminfo").write_text("MemTotal: 999999 kB\nMemAvailable: 400000 kB\n")
    wrapper = hosts.with_mounts(f"mount --bind {tmp_path}/meminfo /proc/meminfo")
    assert run_fresh(leaves_before_its_time, wrapper=wrapper)


@pytest.mark.parametrize("then", ["wait", "exit"])
def test_the_template_ends_with_the_trainer(then):
    with Fresh(idle_template, 1, then) as trainer:
        template = int(trainer.line("template"))
        trainer.process.kill() if then == "wait" else trainer.result()
        assert wait_for(lambda: not procfs.running(template), timeout=1 if then == "wait" else 0)


class SlowToPickle(Items):
    def __getstate__(self):
        time.sleep(2.5)
        return vars(self)


def test_the_template_waits_for_a_slow_pickle():
    assert template_of() == template_of(SlowToPickle(parent, 1))


def templates():
    with open(f"/proc/self/task/{os.getpid()}/children") as file:
        pids = map(int, file.read().split())
    return [pid for pid in pids if b"template" in procfs.command_line(pid)]


def interrupted_while_the_template_imports():
    def interrupt_once_it_runs(*_):
        if found := templates():
            os.kill(found[0], signal.SIGSTOP)
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt_once_it_runs)
    signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
    with pytest.raises(KeyboardInterrupt):
        template_of()
    return templates(), template_of() != os.getpid()


def test_ctrl_c_while_the_template_imports():
    assert run_fresh(interrupted_while_the_template_imports) == ([], True)


def parents_of_persistent_workers():
    return list(loader_of(Items(parent, 1), persistent_workers=True)) == [os.getpid()], templates()


def test_persistent_workers_need_no_template():
    assert run_fresh(parents_of_persistent_workers) == (True, [])


def preloaded(_):
    return b"forkserver" in procfs.command_line(os.getppid())


def with_preloads():
    multiprocessing.set_forkserver_preload(["torch"])
    return list(loader_of(Items(preloaded, 1), "forkserver")), templates()


def test_a_forkserver_with_preloads_is_used_as_it_is():
    assert run_fresh(with_preloads) == ([True], [])


SCRIPT = """
import atexit, json, os, signal, sys, time
{first}
import torch, shmloader
log = open(sys.argv[1], "a")
atexit.register(log.write, "exit hook of " + __name__ + ";")
signal.signal(signal.SIGUSR1, lambda *_: log)  # This keeps the script's globals alive.

class Data:
    def __init__(self): self.trainer = os.getpid()
    def __len__(self): return 1
    def __getitem__(self, index):
        log.write("unflushed;")
        return __name__, int(found), os.getppid() == self.trainer

if __name__ == "__main__":
    loader = shmloader.make_loader(
        Data(), None, num_workers=1, multiprocessing_context=sys.argv[2], transport=sys.argv[3]
    )
    first = list(loader)
    time.sleep(2.5 * ('simulator' in sys.modules))  # The template ends meanwhile.
    print(json.dumps([*first, *loader]))
"""


def run_script(folder, method, transport, first="found = 1"):
    (folder / "train.py").write_text(SCRIPT.format(first=first))
    log = folder / f"{transport}.log"
    command = [sys.executable, folder / "train.py", log, method, transport]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_worker_imports_the_script_and_exits_as_on_stock(tmp_path, method):
    (got, log), (_, expected_log) = (run_script(tmp_path, method, t) for t in ("ring", "stock"))
    assert [name for name, *_ in got] == ["__mp_main__"] * 2
    assert log == expected_log


BEFORE_TORCH = {
    "an ImportError": "import simulator; found = 1",
    "one that is caught": "try: import simulator; found = 1\nexcept ImportError: found = 0",
    "an assertion": "assert 'torch' not in sys.modules; found = 1",
    "a variable": "found = 'torch' not in sys.modules; os.environ['OMP_X'] = __name__",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", BEFORE_TORCH)
def test_a_script_that_must_come_before_torch(tmp_path, kind):
    (tmp_path / "simulator.py").write_text(
        "import sys\nif 'torch' in sys.modules: raise ImportError('import me before torch')"
    )
    # A newer forkserver preloads the script, and then there is no template.
    method = "forkserver" if sys.version_info < (3, 13) else "spawn"
    batches, _ = run_script(tmp_path, method, "ring", first=BEFORE_TORCH[kind])
    # Each worker saw what the trainer saw, and the second was the trainer's own child.
    assert batches == [["__mp_main__", 1, False], ["__mp_main__", 1, True]]


def from_a_folder_that_is_made_later(folder):
    sys.path.insert(0, str(folder))
    template = template_of()
    folder.mkdir()
    (folder / "late.py").write_text("import os\ndef parent(_): return os.getppid()")
    importlib.invalidate_caches()
    return template_of(Items(importlib.import_module("late").parent, 1)) == template


def test_a_worker_finds_a_module_that_the_template_did_not(tmp_path):
    assert run_fresh(from_a_folder_that_is_made_later, tmp_path / "code")


def end_of_a_replaced_stream():
    multiprocessing.resource_tracker.ensure_running()
    (reader, writer), usual = os.pipe(), os.dup(1)
    os.dup2(writer, 1)
    os.close(writer)
    template_of()
    os.dup2(usual, 1)
    return select.select([reader], [], [], 1.5)[0] and os.read(reader, 1)


def test_the_template_lets_go_of_a_stream_that_the_trainer_has_closed():
    assert run_fresh(end_of_a_replaced_stream) == b""


def with_a_module_that_hides_one_of_pythons(folder):
    sys.path.insert(0, str(folder))
    return template_of() != os.getpid()


def test_a_types_module_on_the_programs_path_does_no_harm(tmp_path):
    (tmp_path / "types.py").write_text("Label = int")
    with Fresh(with_a_module_that_hides_one_of_pythons, tmp_path) as job:
        assert job.result() and job.output == ""
