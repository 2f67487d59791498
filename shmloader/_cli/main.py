"""Parses the command line. Each command is imported only when it runs, as most need torch."""

import argparse
import contextlib
import importlib
import importlib.metadata
from collections.abc import Sequence

from shmloader._sizes import parse_size
from shmloader._switches import check_switches


def _at_least(least: int, text: str) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(
            f"expected a whole number of {least} or more, not {text!r}"
        )
    return int(text)


def _positive(text: str) -> int:
    return _at_least(1, text)


def _count(text: str) -> int:
    return _at_least(0, text)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]


def _seed(text: str) -> int:
    with contextlib.suppress(ValueError):
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text.strip().removesuffix("s"))) > 0:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")


def _size(text: str) -> int:
    try:
        return parse_size(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shmloader", description="A shared-memory ring transport for PyTorch's DataLoader."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("shmloader")
    )
    commands = parser.add_subparsers(dest="module", required=True, metavar="{bench,doctor,run}")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add = command("bench", "Measure the ring against the stock DataLoader.").add_argument
    add(
        "target",
        nargs="?",
        metavar="module:callable",
        help="gives your own dataset or DataLoader (default: the standard workloads)",
    )
    add("--workloads", metavar="A,B", help="which standard workloads to run (default: all)")
    add("--workers", type=_counts, default=[2], metavar="N,M", help="worker counts (default: 2)")
    add("--batches", type=_positive, metavar="N", help="batches in an epoch")
    add("--batch-size", type=_positive, metavar="N", help="for your own dataset (default: 32)")
    add("--rounds", type=_positive, default=5, metavar="N", help="timed epochs (default: 5)")
    add("--json", action="store_true", help="print JSON in place of the table")

    add = command("doctor", "Report this host's limits, and try both transports.").add_argument
    add(
        "target",
        nargs="?",
        metavar="module:callable",
        help="check your own dataset or DataLoader for silent bugs instead",
    )
    add("--json", action="store_true", help="print JSON in place of the report")

    add = command("run", "Run a command, with the ring for every DataLoader in it.").add_argument
    add("--ring-bytes", type=_size, metavar="SIZE", help="shared memory for each worker")
    add(
        "--max-restarts",
        type=_count,
        default=0,
        metavar="N",
        help="dead workers to replace in an epoch",
    )
    add("--max-bad-samples", type=_count, default=0, metavar="N", help="bad samples to replace")
    add("--seed", type=_seed, metavar="N", help="give each sample its own fixed random draws")
    add(
        "--sample-timeout",
        type=_seconds,
        metavar="SECONDS",
        help="kill a worker that is stuck on a sample",
    )
    add("--stats", action="store_true", help="print each loader's statistics at exit")
    add("--trace", metavar="FILE", help="write a timeline that Perfetto opens")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        check_switches()
    except ValueError as error:
        parser.error(str(error))
    module = "bench.command" if options.module == "bench" else options.module
    if module == "doctor" and options.target is not None:
        module = "checkup.command"
    if module in ("bench.command", "checkup.command"):
        from shmloader._api.fallback import obstacle

        if why := obstacle():
            parser.exit(2, f"shmloader {options.module}: the ring cannot work here: {why}\n")
    try:
        status: int = importlib.import_module(f"shmloader._cli.{module}").main(options)
    except KeyboardInterrupt:
        return 130
    return status
