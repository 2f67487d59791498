"""A forkserver imports this after the user's preloads. If those brought torch, the server also
imports a worker's own modules, which saves each worker that time."""

import importlib
import sys

from shmloader._start.modules import WORKER_MODULES

if "torch" in sys.modules:
    for _name in WORKER_MODULES:
        if _name.startswith("shmloader."):
            importlib.import_module(_name)
