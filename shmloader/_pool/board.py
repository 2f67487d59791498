"""The trainer's side of the board, on which a seeded loader's tasks wait for any free worker."""

from typing import NamedTuple

from shmloader import _core
from shmloader._compat.mp import Inherited
from shmloader._errors import SegmentError
from shmloader._os import backing
from shmloader._worker.config import BoardConfig


class Learnt(NamedTuple):
    """What one iterator's workers have found out. The loader's next iterator starts from it."""

    window: int = 2  # How many batches must be loaded ahead, so that the trainer need not wait.
    loading_seconds: float = 0.0
    travel_seconds: float = 0.0


class Board:
    def __init__(self, inbox: _core.Inbox, workers: int, slots: int, learnt: Learnt) -> None:
        self._shape = workers, slots
        self._file = backing.create_segment(_core.board_bytes(workers, slots))[0]
        self.native = _core.TrainerBoard(inbox, self._file, workers, slots, learnt)

    @staticmethod
    def if_room(inbox: _core.Inbox, workers: int, slots: int, learnt: Learnt) -> "Board | None":
        """Without a board, each worker loads what torch gives it. The batches are the same."""
        try:
            return Board(inbox, workers, slots, learnt)
        except SegmentError:
            return None

    def config(self) -> BoardConfig:
        return BoardConfig(Inherited(self._file.fileno()), self._shape)
