"""Each test runs one of programs/ as a user would, with /dev/shm read-only, where stock fails.

Importing a library takes far longer than any check, so a program holds all the checks of one.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from support.fresh import environment
from support.hosts import with_dev_shm

pytestmark = pytest.mark.timeout(400)

PROGRAMS = Path(__file__).with_name("programs")
RUN = (sys.executable, "-m", "shmloader", "run")
ANNOUNCEMENT = "shmloader: the ring transport is in use"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def read_only_dev_shm():
    try:
        return with_dev_shm("ro")
    except pytest.skip.Exception as refusal:
        # The programs still ask stats() what carried their batches.
        warnings.warn(f"/dev/shm stays writable: {refusal}", stacklevel=1)
        return []


@pytest.fixture
def run(tmp_path):
    """Runs a program to its end, and returns its output."""

    def run(name, *args, launcher=(sys.executable,), ranks=1, needs_dev_shm=False):
        wrapper = [] if needs_dev_shm else read_only_dev_shm()
        env = environment(
            READ_ONLY_DEV_SHM="1" if wrapper else "",
            OMP_NUM_THREADS="1",
            CUDA_VISIBLE_DEVICES="",
            GLOO_SOCKET_IFNAME="lo",
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=free_port(),
            HF_HUB_OFFLINE="1",
            HF_HOME=str(tmp_path / "huggingface"),
        )
        # A file and not a pipe, which a process left behind would hold open.
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                [*wrapper, *launcher, PROGRAMS / name, *args],
                cwd=tmp_path,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(300)
            finally:
                # SIGTERM first: torchrun's ranks have sessions of their own, and it ends them.
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            output = log.read()
        assert process.wait() == 0, output
        assert output.count("all checks passed") == ranks, output
        assert "keeps growing" not in output, output
        return output

    return run


def reported_batches(output):
    """The batch counts that `shmloader run --stats` printed, by rank."""
    found = re.findall(r"shmloader: rank (\d), .*\n +transport +ring\n +batches +(\d+) ", output)
    return sorted((int(rank), int(batches)) for rank, batches in found)


def test_lightning_with_make_loader(run):
    run("with_lightning.py", "make_loader", ranks=2)


def test_lightning_under_shmloader_run(run):
    output = run(
        "with_lightning.py", "unmodified", launcher=(*RUN, "--stats", sys.executable), ranks=2
    )
    assert output.count(ANNOUNCEMENT) == 1, output
    assert {(0, 8), (1, 8)} <= set(reported_batches(output)), output


def test_lightning_logs_the_scalars_of_a_window(run):
    run("with_lightning_logging.py")


def test_lightning_resumes_a_seeded_loader(run):
    run("with_lightning_resume.py", ranks=2)


def test_a_seed_reaches_albumentations_and_monai(run):
    run("with_seeded_transforms.py")


def test_torchrun_with_distributed_data_parallel(run):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2")
    address = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    output = run("with_torchrun.py", launcher=(*RUN, "--stats", *torchrun, *address), ranks=2)
    assert output.count(ANNOUNCEMENT) == 1, output
    assert reported_batches(output) == [(0, 8), (0, 8), (1, 8), (1, 8)], output


def test_torchrun_when_one_rank_meets_bad_samples(run):
    options = ("--stats", "--max-bad-samples", "2", "--max-restarts", "1", "--sample-timeout", "60")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2")
    address = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    output = run("with_a_bad_sample.py", launcher=(*RUN, *options, *torchrun, *address), ranks=2)
    assert output.count("is bad, and index") == 4, output
    assert output.count("2 bad samples, 4 times in all: 5, 11") == 1, output


def test_hugging_face_trainer(run):
    run("with_transformers.py")


def test_advice_under_hugging_face_trainer(run):
    run("with_transformers_advice.py")


def test_accelerate(run):
    run("with_accelerate.py")


def test_torchdata(run):
    run("with_torchdata.py")


def test_pyg(run):
    run("with_pyg.py")


def test_webdataset(run):
    run("with_webdataset.py")


def test_tensordict(run):
    run("with_tensordict.py")


def test_monai(run):
    run("with_monai.py")


def test_fastai(run):
    run("with_fastai.py")


def test_a_jupyter_kernel(run):
    run("with_jupyter.py")


def test_joblib(run):
    run("with_joblib.py", needs_dev_shm=True)


def test_polars(run):
    run("with_polars.py")


def test_what_uses_dev_shm_itself(run):
    run("with_dev_shm.py", needs_dev_shm=True)
