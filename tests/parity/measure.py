"""Runs a program in a session of its own, and measures that whole job from outside.

The job's memory is the anonymous PSS of its processes, plus the allocated blocks of each shared
memory file that any of them has open or mapped. A file counts once and in full, so a batch in
flight that nobody has mapped counts too. No other process on the host can change the figure.

A program talks to the observer over a socket, and waits for each answer. That is how the observer
sees the same moments in every run, however loaded the machine is.
"""

import contextlib
import dataclasses
import functools
import os
import re
import select
import socket
import time
import uuid
from pathlib import Path

from support.fresh import Fresh

IDLE_SECONDS = 3
_TIMEOUT_SECONDS = 240
_TICK_SECONDS = 0.01
_SAMPLE_SECONDS = 0.05
# A job has settled when none of its threads could run on this many looks in a row. A thread that
# waits for a busy CPU counts as running. A job that is behind stock gets longer to catch up.
_LOOKS, _LOOKS_WHEN_BEHIND = 4, 100
_GONE = (FileNotFoundError, ProcessLookupError)


@dataclasses.dataclass
class Figures:
    values: list = dataclasses.field(default_factory=list)
    peak: int = 0
    # Bytes and processes at each moment that the program named.
    memory: dict = dataclasses.field(default_factory=dict)
    processes: dict = dataclasses.field(default_factory=dict)
    # At each slow step, the batches that the workers had loaded since the program's start.
    loaded: list = dataclasses.field(default_factory=list)


def _read(folder, name):
    with open(f"{folder}/{name}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def _state(folder):
    return _read(folder, "stat").rpartition(")")[2].split()[0]


def _processes(session):
    """The /proc folder of each live process. Orphans keep their session, so they are found too."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(*_GONE):
            if os.getsid(int(pid)) == session and _state(f"/proc/{pid}") not in "ZX":
                found.add(f"/proc/{pid}")
    return found


def _asleep(session):
    with contextlib.suppress(*_GONE):
        tasks = [f"{folder}/task" for folder in _processes(session)]
        return all(_state(f"{task}/{tid}") == "S" for task in tasks for tid in os.listdir(task))
    return False


@functools.cache
def _shared_memory_devices():
    """Those of /dev/shm, and of memfds and shared anonymous mappings."""
    with open(os.memfd_create("probe")) as memfd:
        return {os.stat("/dev/shm").st_dev, os.stat(memfd.fileno()).st_dev}


def _shared_files(folder):
    """{(device, inode): bytes} of the shared memory that a process has open or mapped."""
    devices = _shared_memory_devices()
    names = "|".join(f"{os.major(device):02x}:{os.minor(device):02x}" for device in devices)
    paths = [f"{folder}/fd/{fd}" for fd in os.listdir(f"{folder}/fd")]
    mapping = rf"\n0*(\w+)-0*(\w+) \S+ \w+ (?:{names}) "
    for start, end in re.findall(mapping, "\n" + _read(folder, "maps")):
        paths.append(f"{folder}/map_files/{start}-{end}")
    files = {}
    for path in paths:
        with contextlib.suppress(*_GONE):
            if (file := os.stat(path)).st_dev in devices:
                files[file.st_dev, file.st_ino] = file.st_blocks * 512
    return files


def _anonymous(folder):
    return int(_read(folder, "smaps_rollup").partition("Pss_Anon:")[2].split()[0]) << 10


def _memory(session):
    """The job's bytes, or 0 if a process came or went meanwhile, which shifts the others' PSS."""
    folders = _processes(session)
    with contextlib.suppress(*_GONE, PermissionError):
        files = {}
        for folder in folders:
            files |= _shared_files(folder)
        total = sum(files.values()) + sum(map(_anonymous, folders))
        # A process that is exiting has no command line, although it is not yet a zombie.
        whole = all(_read(folder, "cmdline") for folder in folders)
        if whole and _processes(session) == folders:
            return total
    return 0


def can_measure():
    """Following the links in map_files takes CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN."""
    try:
        os.stat(next(Path("/proc/self/map_files").iterdir()))
        return _anonymous("/proc/self") > 0
    except (OSError, IndexError):
        return False


def ask(request):
    """From any process of the job. Returns when the observer has done what is asked.

    "loaded" counts a batch, and "sample" measures memory at once. Any other request waits for the
    job to settle: "step" then notes the batches loaded, and the rest name a moment to be compared.
    """
    with socket.socket(socket.AF_UNIX) as observer:
        observer.connect("\0" + os.environ["PARITY_OBSERVER"])
        observer.sendall(request.encode())
        observer.recv(1)


class _Observer:
    def __init__(self, server, session, expected_loaded):
        self.figures = Figures()
        self._server, self._session, self._expected_loaded = server, session, expected_loaded
        self._loaded = self._calm_looks = self._next_sample = self._last_sample = 0
        self._waiting = None

    def tick(self):
        if select.select([self._server], [], [], _TICK_SECONDS)[0]:
            self._calm_looks = 0
            self._take_request()
        elif self._waiting:
            self._calm_looks = self._calm_looks + 1 if _asleep(self._session) else 0
            if self._calm_looks >= self._looks_needed():
                self._answer()
        if time.monotonic() >= self._next_sample:
            self._sample_unasked()

    def _take_request(self):
        asker, _ = self._server.accept()
        request = asker.recv(256).decode()
        if request == "loaded":
            self._loaded += 1
        elif request == "sample":
            self._sample()
        else:
            self._waiting = asker, request
            return
        asker.close()

    def _looks_needed(self):
        expected = self._expected_loaded[len(self.figures.loaded) :]
        behind = self._waiting[1] == "step" and expected and self._loaded < expected[0]
        return _LOOKS_WHEN_BEHIND if behind else _LOOKS

    def _answer(self):
        asker, request = self._waiting
        if not (memory := self._sample()):
            return
        if request == "step":
            self.figures.loaded.append(self._loaded)
        else:
            self.figures.memory[request] = memory
            self.figures.processes[request] = len(_processes(self._session))
        self._waiting = None
        asker.close()

    def _sample(self):
        memory = _memory(self._session)
        self.figures.peak = max(self.figures.peak, memory)
        return memory

    def _sample_unasked(self):
        # A running job can be counted too high: memory may move between two of our reads, and a
        # child of vfork shows all of its parent's. So a level counts once it has shown twice.
        began = time.thread_time()
        memory = _memory(self._session)
        self.figures.peak = max(self.figures.peak, min(memory, self._last_sample))
        self._last_sample = memory
        # Reading PSS walks the page tables. Leave nine tenths of a CPU to the job.
        pause = max(_SAMPLE_SECONDS, 9 * (time.thread_time() - began))
        self._next_sample = time.monotonic() + pause


def observe(function, *args, expected_loaded=()):
    """The Figures of `function(*args)` in a new interpreter. What it returns are the values."""
    name = f"parity-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("\0" + name)
        server.listen()
        with Fresh(function, *args, env={"PARITY_OBSERVER": name}) as job:
            session = job.process.pid
            observer = _Observer(server, session, expected_loaded)
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while job.process.poll() is None and time.monotonic() < deadline:
                observer.tick()
            observer.figures.values = job.result(timeout=0)
            # The forkserver and the resource tracker leave only once they see the trainer gone.
            deadline = time.monotonic() + 20
            while (left := _processes(session)) and time.monotonic() < deadline:
                time.sleep(_TICK_SECONDS)
            observer.figures.processes["after exit"] = len(left)
    return observer.figures
