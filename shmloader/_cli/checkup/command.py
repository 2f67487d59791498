"""Runs the checks, and prints what they found."""

import argparse
import json
import sys
import textwrap
import traceback
import warnings
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shmloader._cli.checkup import draws, growth, seeds, streams
from shmloader._cli.checkup.probe import with_two_workers
from shmloader._cli.target import BadTarget, resolve
from shmloader._os import memory
from shmloader._switches import ring_is_off


def main(options: argparse.Namespace) -> int:
    try:
        if ring_is_off():
            raise BadTarget("the checks need the ring, so unset SHMLOADER_TRANSPORT")
        source = resolve(options.target)
    except BadTarget as error:
        print(f"shmloader doctor: {error}", file=sys.stderr)
        return 2
    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", "shmloader: .* keeps growing")  # That has its own check.
    is_stream = isinstance(with_two_workers(source).dataset, IterableDataset)
    checks: dict[str, Any] = {"stream": streams} if is_stream else {"random draws": draws}
    if not is_stream and seeds.seed_of(source) is not None:
        checks = {"seed": seeds}
    if memory.MEASURES_GROWTH:
        checks["memory"] = growth
    try:
        results = {name: check.find(source) for name, check in checks.items()}
    except Exception:
        print(
            f"{traceback.format_exc()}shmloader doctor: the loader fails with workers",
            file=sys.stderr,
        )
        return 2
    workers = getattr(source, "num_workers", 2) if isinstance(source, DataLoader) else 2
    bugs = {
        name: [it.text for it in found if it.least_workers <= workers]
        for name, found in results.items()
    }
    if options.json:
        print(json.dumps({"target": options.target, "findings": bugs}, indent=1))
    else:
        print(f"{options.target}, on 2 workers:")
        for name, found in results.items():
            harmless = (
                f"sound with your num_workers={workers}, but not with more" if found else "sound"
            )
            print(f"  {name:<14}{'BUG' if bugs[name] else harmless}")
            for finding in found:
                print(textwrap.indent(textwrap.fill(finding.text, 96), "    "))
    return int(any(bugs.values()))
