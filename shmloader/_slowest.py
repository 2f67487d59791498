"""The slowest samples that a Meter has seen, and the text in which it keeps them."""

import ast
import contextlib
import zlib
from collections.abc import Iterable
from time import perf_counter
from typing import Any, NamedTuple

from shmloader import _core
from shmloader._indices import FirstIndices, index_key, short_form

MOST = 8
# A quicker sample is never listed. Noting one takes about a tenth of this.
_LEAST_SECONDS = 1e-4
# MOST lines with so long a label fit the text of a Timing.
_LABEL_CHARACTERS, _SHOWN_OF_MANY = 50, 4
_MOST_KEPT = 256


class Note(NamedTuple):
    """One load of a slow sample."""

    ended_at: float
    seconds: float
    label: str
    timed_out: bool = False

    @property
    def sample(self) -> Any:
        """Its index."""
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            index = ast.literal_eval(self.label)
            return FirstIndices(map(index_key, index)) if type(index) is list else index_key(index)
        return self.label


def new_meter(endpoint: _core.WorkerEndpoint | None) -> _core.Meter:
    """Make one for each epoch, or a cold first epoch would hide the slow samples of the others."""
    slowest: dict[str, float] = {}
    lines: dict[str, str] = {}

    def on_slow(index: Any, seconds: float) -> tuple[float, str]:
        with contextlib.suppress(Exception):  # An index may be an object of the user's.
            if seconds > slowest.get(label := label_of(index), 0):
                slowest[label] = seconds
                lines[label] = f"{perf_counter():.4f} {seconds:.6f} {label}"
        if len(slowest) > MOST:
            quickest = min(slowest, key=slowest.__getitem__)
            del slowest[quickest], lines[quickest]
        text = "\n".join(lines.values())
        bar = min(slowest.values()) if len(slowest) == MOST else _LEAST_SECONDS
        return bar, f"{zlib.crc32(text.encode())}\n{text}"

    return _core.Meter(endpoint, on_slow, _LEAST_SECONDS)


def label_of(index: Any) -> str:
    """A short literal. It is a list if one call of the dataset loads a whole batch."""
    if not (isinstance(index, (list, range)) or getattr(index, "ndim", 0) > 0):
        return _literal(index, _LABEL_CHARACTERS)
    parts = [_literal(part, _LABEL_CHARACTERS - 2) for part in index[:_SHOWN_OF_MANY]]
    while len(label := f"[{', '.join(parts)}]") > _LABEL_CHARACTERS:
        parts.pop()
    return label


def _literal(index: Any, most: int) -> str:
    """Keeps the end of a long index, which is where paths differ."""
    literal = ascii(index := short_form(index))
    end = (index if isinstance(index, str) else literal)[-most:] if len(literal) > most else ""
    while len(literal) > most:
        literal = ascii("..." + (end := end[1:]))
    return literal


def read_notes(timing: _core.Timing) -> list[Note]:
    """Empty if the text was being rewritten as it was copied."""
    checksum, _, text = timing.slowest().rstrip(b"\0").partition(b"\n")
    if checksum != b"%d" % zlib.crc32(text):
        return []
    lines = (line.split(" ", 2) for line in text.decode().splitlines())
    return [Note(float(ended_at), float(seconds), label) for ended_at, seconds, label in lines]


def slowest_of(notes: Iterable[Note]) -> list[Note]:
    """Slowest first, with one note for an index."""
    by_label: dict[str, Note] = {}
    for note in sorted(notes, key=lambda note: -note.seconds):
        by_label.setdefault(note.label, note)
    return list(by_label.values())[:MOST]


def worth_keeping(notes: list[Note]) -> list[Note]:
    """Bounds the list, by dropping the notes that are not among the slowest since any moment."""
    if len(notes) <= _MOST_KEPT:
        return notes
    kept: list[Note] = []
    slowest: list[Note] = []
    for note in sorted(set(notes), reverse=True):
        if len(slowest) < MOST or note.seconds > slowest[-1].seconds:
            slowest = slowest_of([*slowest, note])
            kept += [note] * (note in slowest)
    return list({*kept[: _MOST_KEPT // 2], *slowest})
