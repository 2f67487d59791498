"""A user's install is never in the way: where the ring cannot work, loaders are stock's."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.fresh import environment

import shmloader
from shmloader import _core, _native

EVERY_ENTRY_POINT = """
import pickle, sys, warnings
import torch
from torch.utils.data import DataLoader, dataloader
exec(sys.argv[1])
import shmloader

def padded(samples):
    return shmloader.empty((len(samples), 5000)).fill_(samples[0]["n"])

def report(loader):
    batches = list(loader)
    assert [int(batch.max()) for batch in batches] == [0, 2] and batches[0].is_shared()
    print(shmloader.stats(loader).transport)

warnings.simplefilter("always")
items = shmloader.SharedList({"n": torch.tensor(n), "bulk": bytes(1 << 19)} for n in range(9))[:4]
assert items[-1]["n"] == 3 and pickle.loads(pickle.dumps(items)) == items
options = {"batch_size": 2, "collate_fn": padded, "multiprocessing_context": "fork"}
report(shmloader.make_loader(items, num_workers="auto", ring_bytes="8MiB", **options))
report(shmloader.make_loader(items, num_workers=1, device="cpu", **options))
context = pickle.loads(pickle.dumps(shmloader.RingContext("fork")))
report(DataLoader(items, num_workers=1, **options | {"multiprocessing_context": context}))
shmloader.install()
report(DataLoader(items, num_workers=1, **options))
assert len(list(DataLoader(items))) == 4
shmloader.uninstall()
print(shmloader.stats(DataLoader(items)).verdict)

for name in ("max_restarts", "max_bad_samples", "sample_timeout"):
    given = {name: 1}
    context = shmloader.RingContext(**given)
    for use in (
        lambda: shmloader.make_loader(items, num_workers=1, **given),
        lambda: shmloader.install(**given),
        lambda: iter(DataLoader(items, num_workers=1, multiprocessing_context=context)),
    ):
        try:
            use()
        except shmloader.ShmLoaderError as error:
            assert f"{name} needs the ring" in str(error)
        else:
            raise AssertionError(name)
assert len(shmloader.make_loader(items, num_workers=1, transport="stock", max_restarts=1)) == 4
"""

RENAME_AN_ATTRIBUTE = """
for function in vars(dataloader._MultiProcessingDataLoaderIter).values():
    if code := getattr(function, "__code__", None):
        names = tuple("_renamed" if name == "{}" else name for name in code.co_names)
        function.__code__ = code.replace(co_names=names)
"""
RENAME_A_PARAMETER = """
code = (loop := torch.utils.data._utils.worker._worker_loop).__code__
loop.__code__ = code.replace(co_varnames=("kind", *code.co_varnames[1:]))
"""
FAIL_THE_TRIAL = """
from shmloader import _core, _native, SegmentError
def fail():
    raise SegmentError("shm_open: Operation not permitted")
_native.BACK_END, _core.try_os_layer = "portable", fail
"""
NO_GIL = """
import types
flags = {name: getattr(sys.flags, name) for name in dir(sys.flags) if name[0] != "_"}
sys.flags = types.SimpleNamespace(**flags | {"gil": 0})
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package as a user would have it."""
    ignore = shutil.ignore_patterns("_core*.so")
    folder = shutil.copytree(Path(shmloader.__file__).parent, tmp_path / "shmloader", ignore=ignore)
    shutil.copy(_core.__file__, folder)
    (folder / "_build.py").write_text("IS_FOR_DEVELOPMENT = False\nFAILURE = ''\n")
    return folder


def remove_module(package):
    next(package.glob("_core*.so")).unlink()
    (package / "_build.py").write_text("IS_FOR_DEVELOPMENT = False\nFAILURE = 'we had no tools'\n")


def python(package, *args, **env):
    env = environment(**env) | {"PYTHONPATH": str(package.parent)}
    command = [sys.executable, *args]
    return subprocess.run(command, env=env, cwd=package.parent, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("damage", "code", "reason"),
    [
        (remove_module, "", "without its compiled module, as we had no tools"),
        (lambda it: next(it.glob("_core*.so")).write_text("?"), "", "cannot be loaded: .*_core"),
        (None, "del torch._C._len_torch_dispatch_stack", "lacks torch._C._len_torch_dispatch"),
        *(
            (None, RENAME_AN_ATTRIBUTE.format(name), f"lacks _MultiProcessingDataLoaderIter.{name}")
            for name in ("_worker_pids_set", "_data_queue", "_rcvd_idx", "_workers")
        ),
        (None, RENAME_A_PARAMETER, "lacks the worker loop's parameter dataset_kind"),
        (None, FAIL_THE_TRIAL, "a trial .* failed: shm_open: Operation not permitted"),
        (None, NO_GIL, "needs the GIL, which PYTHON_GIL=0"),
    ],
    ids=[
        *("missing", "unloadable", "torch's module", "pids", "queue", "index", "workers"),
        *("torch's loop", "trial", "no GIL"),
    ],
)
def test_every_entry_point_gives_stock_with_one_warning(package, damage, code, reason):
    if damage:
        damage(package)
    done = python(package, "-c", EVERY_ENTRY_POINT, code)
    assert done.returncode == 0, done.stderr
    *transports, verdict = done.stdout.splitlines()
    assert transports == ["stock"] * 4 and re.search(reason, verdict)
    [warning] = re.findall("shmloader: .*", done.stderr)
    assert re.search(f"using the stock DataLoader.*{reason}", warning)


def test_a_development_build_never_falls_back(package):
    remove_module(package)
    (package / "_build.py").write_text("IS_FOR_DEVELOPMENT = True\nFAILURE = ''\n")
    done = python(package, "-c", "import shmloader; shmloader.make_loader([1], num_workers=1)")
    assert done.returncode == 1 and "ShmLoaderError: shmloader was installed" in done.stderr


def test_the_tests_run_on_a_development_build():
    assert _native.IS_FOR_DEVELOPMENT


SCRIPT = """
import torch
if __name__ == "__main__":
    loader = torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="spawn")
    print(next(iter(loader)).is_shared())
"""


def test_run_runs_the_job_on_stock_unless_a_flag_needs_the_ring(package):
    remove_module(package)
    (package.parent / "train.py").write_text(SCRIPT)
    run, job = ("-m", "shmloader", "run"), (sys.executable, "train.py")
    done = python(package, *run, "--stats", *job)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert done.stderr.count("shmloader: ") == done.stderr.count("we had no tools") == 1
    done = python(package, *run, "--max-bad-samples", "1", *job)
    assert done.returncode == 1 and "max_bad_samples needs the ring" in done.stderr


def test_doctor_and_bench_say_why(package):
    remove_module(package)
    done = python(package, "-m", "shmloader", "doctor", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1 and report["transports"]["stock"]["works"]
    assert "we had no tools" in report["transports"]["ring"]["reason"]
    done = python(package, "-m", "shmloader", "bench")
    assert done.returncode == 2 and "we had no tools" in done.stderr
