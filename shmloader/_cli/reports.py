"""`run --stats` and `run --trace`, in a process of the job: the loaders and their reports."""

import contextlib
import os
import sys
import sysconfig
import textwrap
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed

from shmloader import _core
from shmloader._cli.trace import Trace
from shmloader._compat.mp import Finalize
from shmloader._stats.counters import Counters
from shmloader._stats.summary import summarize

# Their frames lie between a loop and the loader that it iterates.
_WRAPPERS = ("shmloader", "torch", "accelerate", "tqdm", "fastprogress")
# Past so many, all the loaders of one kind that one line iterates are merged.
_MOST_GROUPS = 16


@dataclass
class _Group:
    """Loaders that are one to the user, though a framework may make one for each evaluation."""

    kind: str
    title: str
    place: str
    has_workers: bool
    dataset: Callable[[], object]
    counters: Counters = field(default_factory=Counters)
    loaders: int = 0


class Reports:
    def __init__(self, prints_stats: bool, trace_path: str | None) -> None:
        self._prints_stats, self._trace_path = prints_stats, trace_path
        self._pid = 0
        self._groups: list[_Group] = []
        self._trace: Trace | None = None

    def observe(self, loader: Any, counters: Counters) -> None:
        if self._pid != os.getpid():
            self._pid, self._groups = os.getpid(), []
            self._trace = Trace(self._trace_path, _rank()) if self._trace_path else None
            # atexit would not do: a multiprocessing child skips it, and a forked child repeats it.
            # A negative priority runs once the workers have ended.
            Finalize(None, self._finish, exitpriority=-1)
        _core.before_termination(self._finish)  # Again, as a framework may have reset the signal.
        kind = _kind(loader)
        if not any(it.counters is counters.group and it.kind == kind for it in self._groups):
            group = self._group_for(loader, kind)
            group.loaders += 1
            counters.group = group.counters

    def _group_for(self, loader: Any, kind: str) -> _Group:
        dataset, title = getattr(loader, "dataset", None), kind + _sizes(loader)
        place, is_in_a_library = _place_of_the_loop()
        for group in (it for it in self._groups if it.kind == kind):
            is_alike = group.title == title or len(self._groups) >= _MOST_GROUPS
            is_spent = (
                is_in_a_library or group.dataset() is None or len(self._groups) >= _MOST_GROUPS
            )
            if (group.place == place and is_alike and is_spent) or (
                group.dataset() is dataset and group.title == title
            ):
                return group
        group = _Group(kind, title, place, loader.num_workers > 0, lambda: None)
        with contextlib.suppress(TypeError):  # A list has no weak reference.
            group.dataset = weakref.ref(dataset)
        self._groups.append(group)
        if self._trace:
            group.counters.tracer = self._trace.tracer(f"loader {len(self._groups)}: {title}")
        return group

    def _finish(self) -> None:
        groups, self._groups = self._groups, []
        if self._trace:
            self._trace.close()
        for number, group in enumerate(groups if self._prints_stats else (), 1):
            label = f"loader {number} of {len(groups)}, " * (len(groups) > 1) + f"in {group.place}"
            label += f", made {group.loaders} times" * (group.loaders > 1)
            text = textwrap.indent(str(summarize(group.counters, group.has_workers)), "  ")
            sys.stderr.write(f"shmloader: {group.title} ({label})\n{text}\n")
        sys.stderr.flush()


def _kind(loader: Any) -> str:
    dataset, workers = getattr(loader, "dataset", None), loader.num_workers
    parts = [f"{type(loader).__name__} of {type(dataset).__name__}"]
    if getattr(loader.multiprocessing_context, "_chooses_workers", False):
        parts.append("automatic workers")
    else:
        parts.append(f"{workers or 'no'} worker{'s' * (workers != 1)}")
    rank = _rank()
    return ", ".join(parts if rank is None else [f"rank {rank}", *parts])


def _sizes(loader: Any) -> str:
    dataset, text = getattr(loader, "dataset", None), ""
    if not isinstance(dataset, torch.utils.data.IterableDataset):  # Its len() may read it all.
        with contextlib.suppress(Exception):
            text = f", {len(dataset):,} samples"  # type: ignore[arg-type]
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return text + f", batches of {size}" * bool(size)


def _place_of_the_loop() -> tuple[str, bool]:
    """The line that began the epoch, and whether it is in an installed package."""
    for frame, line in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _WRAPPERS:
            path = frame.f_code.co_filename
            place = f"{frame.f_code.co_name} at {os.path.basename(path)}:{line}"
            return place, path.startswith(sysconfig.get_path("purelib"))
    return "an unknown place", False


def _rank() -> int | str | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
