import json
import re
import subprocess
import sys

import pytest
import torch
from support import hosts
from support.fresh import environment

from shmloader._cli.doctor import _run, _try, render


def doctor(*wrapper, flags=("--json",), **env):
    command = [*wrapper, sys.executable, "-m", "shmloader", "doctor", *flags]
    return subprocess.run(command, env=environment(**env), capture_output=True, text=True)


@pytest.mark.needs("memfd")
def test_a_healthy_host():
    done = doctor(*hosts.with_dev_shm("size=1g"), flags=())
    assert done.returncode == 0
    for text in ("1 GiB, 1 GiB free", "ulimit -n", "Container memory", "memfd"):
        assert text in done.stdout
    paths = dict(re.findall(r"(?m)^  (\w+) +(on|off)\b", done.stdout))
    assert paths.pop("dlpack_exchange") == ("on" if torch.__version__ >= "2.10" else "off")
    assert list(paths.values()) == ["on"] * 5, done.stdout
    assert "  stock  works\n  ring   works\n\nNext: start your job with" in done.stdout


@pytest.mark.needs("memfd")
def test_a_host_where_only_the_ring_works():
    done = doctor(
        *hosts.with_dev_shm("ro,size=64m"), "prlimit", "--nofile=300", SHMLOADER_HOOKS="0"
    )
    report = json.loads(done.stdout)
    off = {name for name, path in report["fast_paths"].items() if "HOOKS" in (path["reason"] or "")}
    assert off == {"torch_allocator_hook", "numpy_allocator_hook"}
    assert done.returncode == 0
    assert (report["dev_shm"]["size_bytes"], report["dev_shm"]["writable"]) == (64 << 20, False)
    assert report["limits"]["open_files"] == 300
    assert report["transports"]["ring"] == {"works": True, "reason": None}
    assert "stock  fails: OSError: [Errno 30] Read-only file system" in render(report)
    report["dev_shm"]["size_bytes"] = 1 << 63  # As on gVisor.
    assert re.match(r"/dev/shm +no limit", render(report))


def test_a_slow_import_of_torch_is_no_hang(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(1.5)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shmloader/_cli").mkdir(parents=True)
    (tmp_path / "shmloader/__init__.py").touch()
    (tmp_path / "shmloader/_cli/quick.py").write_text("main = bool")
    monkeypatch.setattr("shmloader._cli.doctor._TRIAL_SECONDS", 1)
    assert _run("quick") == (["torch is imported"], 0)


@pytest.mark.parametrize(
    ("change", "works"),
    [
        ("import multiprocessing; multiprocessing.set_start_method('forkserver', True)", True),
        ("import torch; torch.full = None", None),
    ],
)
def test_a_fault_of_the_trial_is_not_blamed_on_stock(change, works, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(change)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{environment()['PYTHONPATH']}")
    assert _try("stock")["works"] is works


def test_a_host_where_the_ring_does_not_work():
    # Python would leave .pyc files that are cut short, and later imports would fail on them.
    done = doctor("prlimit", "--fsize=4096", PYTHONDONTWRITEBYTECODE="1")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert "ulimit -f" in report["backing"]["error"]
    assert "ulimit -f" in report["transports"]["ring"]["reason"]


def test_a_ring_that_is_turned_off():
    done = doctor(flags=(), SHMLOADER_TRANSPORT="stock")
    assert done.returncode == 1
    assert done.stdout.count("off: SHMLOADER_TRANSPORT=stock") == 6
    assert done.stdout.count("SHMLOADER_TRANSPORT=stock turns it off\n\nNext: unset") == 1
