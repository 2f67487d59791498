"""Benchmark rows as text."""

import platform
from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]

VALUES = {True: "match", False: "DIFFER", None: "unchecked"}


def columns(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def timing(result: Row) -> str:
    if "error" in result:
        return "failed"
    spread = f"{number(min(result['rounds_ms']))}-{number(max(result['rounds_ms']))}"
    return f"{number(result['ms_per_batch'])} ({spread})"


def title(host: Row) -> str:
    return "{cpu}, {cores} cores, {0} {kernel}, Python {python}, torch {torch}".format(
        platform.system(), **host
    )


def failures(rows: Sequence[Row]) -> list[str]:
    return [
        f"{row['workload']}: {name} failed with {result['error']}"
        for row in rows
        for name, result in row["contenders"].items()
        if "error" in result
    ]


def _both(row: Row, key: str, unit: float) -> str:
    values = (row["contenders"][name].get(key) for name in ("stock", "ring"))
    return " / ".join("-" if value is None else number(value / unit) for value in values)


def _cells(row: Row) -> dict[str, str]:
    contenders = row["contenders"]
    cells = {
        "workload": row["workload"],
        "workers": str(row["workers"]),
        "batches": str(row["batches"]),
        "stock ms": timing(contenders["stock"]),
        "ring ms": timing(contenders["ring"]),
        "speedup": f"{row['speedup']:.1f}x" if row["speedup"] else "-",
    }
    if "seed" in contenders:
        cells["with seed= ms"] = timing(contenders["seed"])
    if "no workers" in contenders:
        alone = contenders["no workers"].get("ms_per_batch")
        cells["no workers ms"] = number(alone) if alone else "failed"
    if any(result.get("peak_bytes") for result in contenders.values()):
        cells["next() CPU ms"] = _both(row, "next_cpu_ms", 1)
        cells["peak MiB"] = _both(row, "peak_bytes", 1 << 20)
    cells["values"] = VALUES[row["values_match"]]
    return cells


def render(host: Row, rows: Sequence[Row]) -> str:
    blocks = [
        f"{title(host)}\n"
        "Times are for one batch: median (fastest-slowest round). Pairs are stock / ring."
    ]
    for persistent in (True, False):
        if table := [_cells(row) for row in rows if row["persistent_workers"] == persistent]:
            names = list(dict.fromkeys(name for cells in table for name in cells))
            lines = [names, *([cells.get(name, "-") for name in names] for cells in table)]
            blocks.append(f"persistent_workers={persistent}\n{columns(lines)}")
    notes = failures(rows)
    notes += [f"num_workers={row['workers']}: {row['verdict']}" for row in rows if "verdict" in row]
    return "\n\n".join(filter(None, [*blocks, "\n".join(dict.fromkeys(notes))]))
