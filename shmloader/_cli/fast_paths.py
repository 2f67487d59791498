"""Tries each fast path as a worker would, and prints why it is off. `doctor` runs this."""

import json

from shmloader import _core
from shmloader._codec.collate import collate_into
from shmloader._compat import collate, tensors
from shmloader._compat.iterator import WorkersIterator
from shmloader._compat.lookup import IS_TESTED_TORCH
from shmloader._compat.quick_next import can_replace_next
from shmloader._os import IS_LINUX
from shmloader._switches import hooks_are_off, ring_is_off


def main() -> None:
    hooks = {
        "torch_allocator_hook": (
            tensors.CAN_COUNT_HOLDERS and _core.hook_torch_allocator(),
            "this libc10 cannot be hooked, as is the case with conda-forge's",
        ),
        "numpy_allocator_hook": (_core.hook_numpy_allocator(), "NumPy has another handler"),
    }
    if not IS_LINUX:
        hooks = {name: (on, "only Linux has it") for name, (on, _) in hooks.items()}
    if hooks_are_off():
        hooks = dict.fromkeys(hooks, (False, "SHMLOADER_HOOKS=0"))
    native = collate_into(None) is not collate.default_collate
    unknown = "this torch differs from those that shmloader knows"
    paths = hooks | {
        "dlpack_exchange": (_core.has_dlpack_exchange(), "it needs torch 2.10 or later"),
        "native_collate": (native, unknown),
        "collate_without_tensors": (native and IS_TESTED_TORCH, unknown),
        "no_profiler_label": (can_replace_next(WorkersIterator), unknown),
    }
    if ring_is_off():
        paths = dict.fromkeys(paths, (False, "SHMLOADER_TRANSPORT=stock"))
    report = {name: {"on": on, "reason": None if on else why} for name, (on, why) in paths.items()}
    print(f"\nfast paths: {json.dumps(report)}")
