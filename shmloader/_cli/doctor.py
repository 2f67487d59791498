"""shmloader doctor."""

import argparse
import contextlib
import json
import queue
import subprocess
import sys
import threading
import time
from typing import IO, Any

from shmloader import _native
from shmloader._errors import SegmentError
from shmloader._os import backing, commands, limits, memory
from shmloader._sizes import format_size
from shmloader._start.ranks import local_ranks
from shmloader._switches import ring_is_off

# A trial times out on a batch well before this, so this limit is for other hangs.
_TRIAL_SECONDS = 60
# That time begins once torch is imported, which can take minutes on a network file system.
_IMPORT_SECONDS = 1800
# A host with no limit on /dev/shm, such as gVisor, reports a size beyond this.
_UNLIMITED_BYTES = 1 << 60
# How the rows begin that mean nothing on a system.
_FOREIGN_ROWS = {
    "darwin": ("/dev/shm", "Address", "Container", "Room"),
    "win32": ("/dev/shm", "Open", "Address", "File", "Container"),
}

# The module is imported by its name, so that a worker which does not fork can find its classes.
_PROGRAM = (
    "import sys, torch; print('torch is imported', flush=True); "
    "from shmloader._cli import {0}; {0}.main(*sys.argv[1:])"
)


def _backing() -> dict[str, str | None]:
    if problem := _native.problem():
        return {"place": None, "error": problem}
    try:
        return {"place": backing.create_segment(8192)[1], "error": None}
    except SegmentError as error:
        return {"place": None, "error": str(error)}


def _run(module: str, *args: str) -> tuple[list[str], int | None]:
    """Run a module of ours. Returns its output and its exit status, which is None if it hung.

    It gets a process group of its own, so that we can end all that it starts.
    """
    trial = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM.format(module), *args],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        start_new_session=True,
    )
    output, deadline = b"", time.monotonic() + _IMPORT_SECONDS
    try:
        chunks: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=_pump, args=(trial.stdout, chunks), daemon=True).start()
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                if not (more := chunks.get(timeout=0.2)):  # On Windows, Ctrl-C waits for this.
                    break
                output += more
                if b"torch is imported" in output:
                    deadline = min(deadline, time.monotonic() + _TRIAL_SECONDS)
    finally:
        commands.kill_session(trial)
        trial.wait()
    status = trial.returncode if time.monotonic() < deadline else None
    return output.decode(errors="replace").splitlines(), status


def _pump(pipe: IO[bytes], chunks: "queue.Queue[bytes]") -> None:
    with pipe:
        while more := pipe.read(65536):
            chunks.put(more)
    chunks.put(b"")


def _fast_paths() -> dict[str, Any]:
    """Empty if torch or shmloader cannot be loaded. The ring's trial then says why."""
    found = (line.partition("fast paths: ")[2] for line in _run("fast_paths")[0])
    return dict(json.loads(next(filter(None, found), "{}")))


def _try(transport: str) -> dict[str, Any]:
    if transport == "ring" and ring_is_off():
        return {"works": False, "reason": "SHMLOADER_TRANSPORT=stock turns it off"}
    lines, status = _run("trial", transport)
    if "trial: ok" in lines:
        return {"works": True, "reason": None}
    if transport == "stock" and "trial: ready" not in lines:
        return {
            "works": None,
            "reason": f"the trial itself failed: {lines[-1] if lines else status}",
        }
    # When stock hangs, the cause is in a traceback that one of its threads printed.
    errors = [line.strip() for line in lines if "Error: " in line or line.startswith("ERROR")]
    if status is None:
        errors.append(f"it hung, and was stopped after {_TRIAL_SECONDS} seconds")
    errors = errors or [*lines[-1:], f"it ended with status {status}"]
    return {"works": False, "reason": "; then ".join(dict.fromkeys([errors[0], errors[-1]]))}


def examine() -> dict[str, Any]:
    room = memory.host_memory().headroom()
    return {
        "dev_shm": backing.dev_shm(),
        "limits": limits.soft_limits(),
        "memory": {
            "container_limit_bytes": memory.host_memory().limit(),
            "headroom_bytes": room and room.size,
            "local_ranks": local_ranks(),
        },
        "backing": _backing(),
        "fast_paths": _fast_paths(),
        "transports": {transport: _try(transport) for transport in ("stock", "ring")},
    }


def render(report: dict[str, Any]) -> str:
    def size(value: int | None, otherwise: str = "no limit") -> str:
        return otherwise if value is None else format_size(value)

    shm, limits, memory, backing = (report[k] for k in ("dev_shm", "limits", "memory", "backing"))
    shm_text = f"{size(shm['size_bytes'])}, {size(shm['free_bytes'])} free"
    if (shm["size_bytes"] or 0) >= _UNLIMITED_BYTES:
        shm_text = "no limit"
    shm_text += "" if shm["writable"] else ", read-only"
    places = {
        "memfd": "memfd, which the size of /dev/shm does not limit",
        "shm_open": "a nameless shm_open object",
        "section": "a nameless section of the paging file",
    }
    place = places.get(backing["place"], f"a nameless file in {backing['place']}")
    ranks = f", shared by {memory['local_ranks']} ranks" if memory["local_ranks"] > 1 else ""
    rows = {
        "/dev/shm": shm_text if shm["exists"] else "missing",
        "Open files (ulimit -n)": limits["open_files"] or "no limit",
        "Address space (ulimit -v)": size(limits["address_space_bytes"]),
        "File size (ulimit -f)": size(limits["file_size_bytes"]),
        "Container memory": size(memory["container_limit_bytes"]),
        "Room for segments": size(memory["headroom_bytes"], "unknown") + ranks,
        "Backing of the ring": f"none: {backing['error']}" if backing["error"] else place,
    }
    foreign = _FOREIGN_ROWS.get(sys.platform, ())
    lines = [f"{name:<27}{text}" for name, text in rows.items() if not name.startswith(foreign)]
    lines += ["", "Fast paths:" if report["fast_paths"] else "Fast paths: unknown"]
    for name, path in report["fast_paths"].items():
        lines.append(f"  {name:<25}" + ("on" if path["on"] else f"off: {path['reason']}"))
    lines += ["", "An epoch of 20 MiB batches on 2 workers:"]
    for name, trial in report["transports"].items():
        outcome = {True: "works", False: "fails: {reason}", None: "unknown, as {reason}"}
        lines.append(f"  {name:<7}" + outcome[trial["works"]].format(**trial))
    return "\n".join([*lines, "", f"Next: {_next_step(report)}"])


def _next_step(report: dict[str, Any]) -> str:
    stock, ring = (report["transports"][name] for name in ("stock", "ring"))
    if not ring["works"]:
        if "SHMLOADER_TRANSPORT=stock turns" in ring["reason"]:
            return "unset SHMLOADER_TRANSPORT, and run `shmloader doctor` again."
        meanwhile = (
            "set SHMLOADER_TRANSPORT=stock" if stock["works"] is not False else "use num_workers=0"
        )
        if "it cannot work here" in ring["reason"] and not _native.IS_FOR_DEVELOPMENT:
            meanwhile = "every loader is a stock DataLoader"
        return f"remove the cause that the ring's line names. Until then, {meanwhile}."
    start = "start your job with `shmloader run --stats python train.py`"
    if stock["works"] is False:
        return f"only the ring works here, so {start}."
    return f"{start}, or check your own loader with `shmloader doctor module:callable`."


def main(options: argparse.Namespace) -> int:
    report = examine()
    print(json.dumps(report, indent=1) if options.json else render(report))
    return 0 if report["transports"]["ring"]["works"] else 1
