"""A timeline in the Chrome trace format. The file is valid JSON after every write."""

import functools
import json
import os
import sys
import threading
from pathlib import Path
from time import perf_counter

from shmloader import _core
from shmloader._sizes import format_size
from shmloader._stats.stopwatch import Tracer

_MOST_HELD_EVENTS, _WRITE_SECONDS = 2000, 1.0
# Perfetto cannot open a much larger file in a browser.
_MOST_BYTES = 256 << 20
_END = b'{"ph":"M","name":"end","pid":1}]\n'


class Trace:
    """To Perfetto, each loader is a process, and the trainer and each worker are its threads."""

    def __init__(self, path: str, rank: object) -> None:
        self._owner, self._lock = _core.Owner(), threading.RLock()
        self._events: list[str] = []
        self._lanes: set[tuple[int, int]] = set()
        self._loaders, self._next_write = 0, 0.0
        self._path, self._size = Path(path), 0
        self._is_open = True
        try:
            self._claim(rank)
        except OSError as error:
            self._stop(error.strerror)
        self._append(b"[\n")

    def _claim(self, rank: object) -> None:
        if rank is None:
            try:
                return self._path.touch(exist_ok=False)
            except FileExistsError:
                pass  # Another process of the job has it.
        mark = f"pid{os.getpid()}" if rank is None else f"rank{rank}"
        self._path = self._path.with_name(f"{self._path.stem}.{mark}{self._path.suffix}")
        self._path.write_bytes(b"")

    def tracer(self, title: str) -> Tracer:
        self._loaders += 1
        self._name("process_name", self._loaders, 0, title)
        return functools.partial(self._add, self._loaders)

    def _name(self, what: str, loader: int, lane: int, name: str) -> None:
        event = {"ph": "M", "name": what, "pid": loader, "tid": _thread(loader, lane)}
        self._events.append(json.dumps(event | {"args": {"name": name}}))

    def _add(self, loader: int, lane: int, name: str, start: float, seconds: float) -> None:
        if not self._is_open or self._owner.inherited():
            return
        if (loader, lane) not in self._lanes:
            self._lanes.add((loader, lane))
            self._name("thread_name", loader, lane, f"worker {lane - 1}" if lane else "trainer")
        # Whole microseconds, rounded alike at both ends, so that neighbours never overlap.
        began, ended = round(start * 1e6), round((start + seconds) * 1e6)
        self._events.append(
            f'{{"ph":"X","name":"{name}","pid":{loader},"tid":{_thread(loader, lane)},'
            f'"ts":{began},"dur":{ended - began}}}'
        )
        if len(self._events) >= _MOST_HELD_EVENTS or start >= self._next_write:
            self._write()

    def _write(self) -> None:
        with self._lock:
            events, self._events = self._events, []
            self._next_write = perf_counter() + _WRITE_SECONDS
            self._append("".join(f"{event},\n" for event in events).encode())
            if self._is_open and self._size > _MOST_BYTES:
                self._stop(f"it has reached {format_size(_MOST_BYTES)}")

    def _append(self, text: bytes) -> None:
        try:
            if self._is_open:
                with self._path.open("r+b") as file:
                    file.seek(self._size)
                    file.write(text + _END)
                self._size += len(text)
        except OSError as error:
            self._stop(error.strerror)

    def _stop(self, why: object) -> None:
        self._is_open = False
        sys.stderr.write(f"shmloader: the trace in {self._path} ends here: {why}\n")

    def close(self) -> None:
        self._write()
        if self._is_open:
            self._is_open = False
            sys.stderr.write(f"shmloader: open {self._path} in https://ui.perfetto.dev\n")


def _thread(loader: int, lane: int) -> int:
    return loader * 1000 + lane
