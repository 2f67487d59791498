"""What max_restarts, max_bad_samples and sample_timeout cost while nothing goes wrong."""

from __future__ import annotations

import argparse
import functools
import sys
from typing import Any

from benchmarks import report
from benchmarks.fresh import run_fresh
from benchmarks.variants import race_variants, with_options
from shmloader._cli.bench.table import VALUES, Row, columns, timing

_OPTIONS: dict[str, dict[str, Any]] = {
    "ring": {},
    "sample_timeout": {"sample_timeout": 60},
    "max_restarts": {"max_restarts": 3},
    "all three": {"max_restarts": 3, "max_bad_samples": 10, "sample_timeout": 60},
}
_TIMEOUT_SECONDS_PER_ROUND = 60


def _measure(name: str, rounds: int) -> Row:
    variants = {label: with_options(**options) for label, options in _OPTIONS.items()}
    return race_variants(name, rounds, variants)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    report.add_selection(parser, "--workloads", ["images", "tokens", "tabular", "detection"])
    parser.add_argument("--rounds", type=report.count, default=7, help="default: %(default)s")
    parser.add_argument("--out", type=report.output_file, required=True, metavar="FILE.json")
    options = parser.parse_args()

    timeout = (options.rounds + 1) * _TIMEOUT_SECONDS_PER_ROUND
    rows = [
        run_fresh(functools.partial(_measure, name, options.rounds), timeout)
        for name in options.workloads
    ]
    lines = [
        [row["workload"], *map(timing, row["contenders"].values()), VALUES[row["values_match"]]]
        for row in rows
    ]
    table = columns([["workload", *_OPTIONS, "values"], *lines])
    title = "Milliseconds for a batch: median (fastest-slowest round)"
    return report.finish(options.out, {"rounds": options.rounds}, rows, [f"{title}\n{table}"])


if __name__ == "__main__":
    sys.exit(main())
