"""Repairs what a worker has inherited from the process that it was forked from."""

import gc
import signal

from shmloader._compat.http_clients import drop_inherited_connections
from shmloader._os import files
from shmloader._worker import file_offsets
from shmloader._worker.config import WorkerConfig


def repair(config: WorkerConfig) -> None:
    """Call this first of all."""
    if config.start == "fork":
        # A collection would write to every inherited object, and so copy its page. It would also
        # finalise the trainer's garbage, which may flush a file again or delete a temporary folder.
        gc.freeze()
    # Or the trainer's event loop would take each signal to this worker for one of its own.
    signal.set_wakeup_fd(-1)
    if config.start != "spawn":  # A forkserver may have imported the script, for all its children.
        drop_inherited_connections()
        inherited = files.read_only_files() if config.files is None else config.files
        file_offsets.share_until_a_seek(inherited)
