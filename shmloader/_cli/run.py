"""shmloader run. The command gets this process's signals, and sets its exit status."""

import argparse
import json
import os
import sys
from pathlib import Path

from shmloader._options import Options
from shmloader._os import commands

# in_child.py reads this variable, in every Python process below this one.
SETTINGS = "_SHMLOADER_RUN"
_OPTIONS = ("ring_bytes", "max_restarts", "max_bad_samples", "sample_timeout", "seed")


def main(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        print("shmloader run: give a command, as in: shmloader run python x.py", file=sys.stderr)
        return 2
    trace = options.trace and os.path.abspath(options.trace)
    try:
        if trace and os.path.exists(trace) and not os.path.isfile(trace):
            raise OSError(0, "it is not a regular file")
        if trace:
            Path(trace).touch()
            os.remove(trace)  # The first process that has a loader makes it anew.
    except OSError as error:
        print(f"shmloader run: cannot write {trace}: {error.strerror}", file=sys.stderr)
        return 2
    boot = str(Path(__file__).resolve().with_name("boot"))
    path = os.environ.get("PYTHONPATH", "")
    if boot not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, path]))
    ring = vars(Options(**{name: getattr(options, name) for name in _OPTIONS}))
    os.environ[SETTINGS] = json.dumps(
        {"options": ring, "stats": options.stats, "trace": trace, "token": _offer_token()}
    )
    try:
        return commands.become(command)
    except OSError as error:
        hint = f". Did you mean: python {command[0]}" if command[0].endswith(".py") else ""
        print(f"shmloader run: cannot run {command[0]}: {error.strerror}{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _offer_token() -> tuple[str, int]:
    """Put one byte in a pipe. The process that takes the byte says that the ring is in use.

    Processes open the pipe through /proc: launchers close descriptors, and a file would be left.
    """
    reader, writer = os.pipe()
    os.write(writer, b"1")
    os.close(writer)
    os.set_inheritable(reader, True)
    return f"/proc/{os.getpid()}/fd/{reader}", os.fstat(reader).st_ino
