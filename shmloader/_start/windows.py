"""The one kind of process that Windows has."""

import sys
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.process import BaseProcess
from typing import Any

from shmloader._compat import spawning_windows
from shmloader._start.process import RingProcess

assert sys.platform == "win32"


class _SpawnProcess(RingProcess, context.SpawnProcess):
    @staticmethod
    def _Popen(process: BaseProcess) -> Any:
        return spawning_windows.Popen(process)

    def kill(self) -> None:
        if self.is_alive():
            BaseProcess.kill(self)

    def terminate(self) -> None:
        self.handle.expect_sigterm()
        self.kill()


def gains_from_template(start_method: str) -> bool:
    return False


def create_process(
    start_method: str, from_template: bool, main: Callable[..., None], *args: object
) -> RingProcess:
    return _SpawnProcess(target=main, args=args)
