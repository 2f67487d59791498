"""What the commands share: their options, their JSON file and the text around their tables."""

from __future__ import annotations

import argparse
import json
import resource
from collections.abc import Iterable, Sequence
from pathlib import Path

from shmloader._cli.bench.measure import describe_host
from shmloader._cli.bench.table import Row, failures, number, title


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {value}")
    return value


def output_file(text: str) -> Path:
    """Checked at the start, so that a bad path does not cost a run."""
    path = Path(text)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if not existed:
        path.unlink()
    return path


def add_selection(parser: argparse.ArgumentParser, flag: str, choices: Iterable[str]) -> None:
    known = list(choices)

    def select(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    parser.add_argument(
        flag, type=select, default=known, metavar="A,B", help=f"default: {','.join(known)}"
    )


def ratio(row: Row, above: str, below: str, key: str = "ms_per_batch") -> str:
    top, bottom = (row["contenders"][name].get(key) for name in (above, below))
    return number(top / bottom) if top and bottom else "-"


def finish(path: Path, settings: Row, rows: Sequence[Row], tables: Iterable[str]) -> int:
    """Write the JSON and print the tables. Returns the exit status."""
    host = describe_host() | {"open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0]}
    path.write_text(json.dumps({"host": host, **settings, "results": rows}, indent=1) + "\n")
    print("\n\n".join(filter(None, [title(host), *tables, "\n".join(failures(rows))])))
    rings = [row["contenders"].get("ring", {}) for row in rows]
    return int(
        any(row["values_match"] is False for row in rows) or any("error" in it for it in rings)
    )
