import gc
import multiprocessing
import signal

import pytest
import torch

pytest.register_assert_rewrite("support")

# OpenMP's thread pool does not survive a fork.
torch.set_num_threads(1)
gc.freeze()  # Spares each collection a walk through all of torch.
# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    from support.lacks import lacks

    for name in filter(lacks, (name for mark in item.iter_markers("needs") for name in mark.args)):
        pytest.skip(f"this host lacks {name}")


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    if multiprocessing.active_children():
        gc.collect()
    left = multiprocessing.active_children()
    for child in left:
        child.kill()
        child.join()
    # An older torch does not wait for stock's workers once it has terminated them.
    assert not [it for it in left if it.name.startswith("Ring")], "this test has left workers"


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def start_method(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--start-method", default="fork", help="for tests that do not name one")


@pytest.fixture(autouse=True, scope="session")
def default_start_method(request):
    method = request.config.getoption("--start-method")
    if method in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method(method, force=True)
    if method == "forkserver":
        multiprocessing.set_forkserver_preload(["torch", "pytest", "shmloader._loader.workers"])
