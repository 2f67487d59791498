"""Runs jobs under real memory limits, and fails if stock finishes one and the ring does not.

The limits are cgroups of a User-Mode Linux guest, which is an ordinary process with a kernel and an
OOM killer of its own. So the host's cgroups stay as they are. A guest has one CPU, no network and
no swap, and sees the host's files read-only. Stock and the ring get a guest each, side by side.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
# The jobs of memory_limit_jobs.py, with limits in MiB near the least that stock needs.
LIMITS = {"training": [896, 960, 1024], "checkpoint": [896, 1024], "cache": [896]}
TRANSPORTS = ("stock", "ring")
JOB_SECONDS = 600
CGROUPS = Path("/sys/fs/cgroup")
# Where a guest finds the one folder of the host that it may write to.
SHARED = Path("/mnt")

# The guest's first process. Its kernel panics if that exits, so it powers off and waits.
INIT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/var/tmp TMPDIR=/var/tmp PYTHONPATH={python_path}
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 {cgroups}
mount -t hostfs -o {folder} hostfs {shared}
mkdir -p /dev/shm
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /var/tmp
{command}
sync
echo o >/proc/sysrq-trigger
sleep 60
"""


class Case(NamedTuple):
    job: str
    limit: int

    def __str__(self) -> str:
        return f"{self.job}-{self.limit}"


class Result(NamedTuple):
    outcome: str
    peak: int
    warned: bool
    seconds: int


def run_limited(case: Case, transport: str) -> Result:
    """In a guest: one job, in a new cgroup."""
    group, log = CGROUPS / str(case), SHARED / f"{case}.log"
    group.mkdir()
    (group / "memory.max").write_text(f"{case.limit}M")
    enter_group = ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "sh"]
    started = time.monotonic()
    with log.open("w") as output:
        trainer = subprocess.Popen(
            [*enter_group, sys.executable, HERE / "memory_limit_jobs.py", case.job, transport],
            stdout=output,
            stderr=output,
        )
    try:
        outcome = "failed" if trainer.wait(JOB_SECONDS) else "finished"
    except subprocess.TimeoutExpired:
        outcome = "timed out"
    (group / "cgroup.kill").write_text("1")
    trainer.wait()
    events = dict(line.split() for line in (group / "memory.events").read_text().splitlines())
    if outcome != "finished" and int(events["oom_kill"]):
        outcome = "OOM-killed"
    return Result(
        outcome,
        peak=int((group / "memory.peak").read_text()) >> 20,
        warned="RuntimeWarning: shmloader:" in log.read_text(errors="replace"),
        seconds=round(time.monotonic() - started),
    )


def run_in_guest(cases: list[Case], transport: str) -> None:
    (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    # While this process has torch's libraries mapped, they stay cached and no job pays for them.
    importlib.import_module("torch")
    for case in cases:
        result = run_limited(case, transport)
        (SHARED / f"{case}.json").write_text(json.dumps(result))
        print(f"{case.job} under {case.limit} MiB on {transport}: {result.outcome}", flush=True)


def find_kernel(work: Path) -> Path:
    """An installed User-Mode Linux, or else Debian's package, unpacked in `work`."""
    if installed := shutil.which("linux.uml"):
        return Path(installed)
    kernel = work / "package/usr/bin/linux.uml"
    if not kernel.exists():
        download = ["apt-get", "download", "-qq", "user-mode-linux"]
        with tempfile.TemporaryDirectory() as folder:
            if not shutil.which("apt-get") or subprocess.run(download, cwd=folder).returncode:
                sys.exit("cannot get User-Mode Linux: run `apt-get update`, or install linux.uml")
            subprocess.run(["dpkg", "-x", *Path(folder).iterdir(), work / "package"], check=True)
    return kernel


@contextlib.contextmanager
def guest(kernel: Path, folder: Path, transport: str) -> Iterator[subprocess.Popen[bytes]]:
    """Boots a guest that runs this script again, and leaves its logs and results in `folder`."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    init = folder / "init"
    command = [sys.executable, str(HERE / "memory_limit.py"), *sys.argv[1:], "--guest", transport]
    init.write_text(
        INIT.format(
            python_path=shlex.quote(os.environ.get("PYTHONPATH", "")),
            cgroups=CGROUPS,
            folder=shlex.quote(str(folder)),
            shared=SHARED,
            command=shlex.join(command),
        )
    )
    init.chmod(0o755)
    boot = ["mem=3G", "rootfstype=hostfs", "ro", f"init={init}", f"uml_dir={folder}"]
    console = ["con=null", "con0=null,fd:1", "loglevel=1"]
    # A session of its own, because the kernel signals its whole process group as it stops.
    with (folder / "console.log").open("w") as output:
        process = subprocess.Popen(
            [kernel, *boot, *console],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for_result(path: Path, process: subprocess.Popen[bytes]) -> Result:
    deadline = time.monotonic() + 2 * JOB_SECONDS
    while True:
        gave_up = process.poll() is not None or time.monotonic() > deadline
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            return Result(*json.loads(path.read_text()))
        if gave_up:
            sys.exit(f"the guest gave no result: see {path.with_name('console.log')}")
        time.sleep(0.5)


def compare(cases: list[Case], work: Path) -> list[str]:
    """Prints the table as the results come, and returns what is wrong."""
    work.mkdir(parents=True, exist_ok=True)
    kernel = find_kernel(work)
    faults, compared = [], 0
    row = "{:<11} {:>9}  {:<9}  {:<10}  {:>8}  {:<6}  {:>7}".format
    print(row("job", "limit MiB", "transport", "outcome", "peak MiB", "warned", "seconds"))
    with contextlib.ExitStack() as stack:
        guests = {t: stack.enter_context(guest(kernel, work / t, t)) for t in TRANSPORTS}
        for case in cases:
            outcomes = {}
            for transport, process in guests.items():
                result = wait_for_result(work / transport / f"{case}.json", process)
                outcomes[transport] = result.outcome
                warned = "yes" if result.warned else "no"
                figures = result.outcome, result.peak, warned, result.seconds
                print(row(*case, transport, *figures), flush=True)
            compared += outcomes["stock"] == "finished"
            if outcomes["stock"] == "finished" != outcomes["ring"]:
                faults.append(f"stock finished and the ring did not: see {work}/ring/{case}.log")
        for process in guests.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
    if not compared:
        faults.append(f"stock finished no job, so nothing was compared: see {work}/stock")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(LIMITS), default=list(LIMITS))
    parser.add_argument(
        "--limits", nargs="+", type=int, metavar="MIB", help="in place of each job's own"
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=HERE.parent / "build/memory-limit",
        help="a folder for the guest's kernel and the logs",
    )
    parser.add_argument("--guest", choices=TRANSPORTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    cases = [Case(job, limit) for job in args.jobs for limit in args.limits or LIMITS[job]]
    cases = list(dict.fromkeys(cases))
    if args.guest:
        run_in_guest(cases, args.guest)
    elif faults := compare(cases, args.work.resolve()):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
