"""shmloader run. Importing torch takes seconds, so each test that does it checks several things."""

import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import venv

import pytest
from support.fresh import environment

RUN = (sys.executable, "-m", "shmloader", "run")
ANNOUNCEMENT = "shmloader: the ring transport is in use\n"

TRAINER = """
def train(batches=3, **options):
    from torch.utils.data import DataLoader
    from support.data import Patterns
    from support.procfs import in_segment

    dataset = Patterns(4 * batches)
    kept = list(DataLoader(dataset, 4, **{"num_workers": 1} | options))
    dataset.check_epoch(kept)
    return "ring" if in_segment(kept[0][0]) else "stock"
"""


@contextlib.contextmanager
def started(*arguments, env=None, cwd=None):
    with subprocess.Popen(
        [*RUN, *map(str, arguments)],
        env=env or environment(OMP_NUM_THREADS="1"),
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(*arguments, status=0, stdin="", **options):
    with started(*arguments, **options) as process:
        out, err = process.communicate(stdin, timeout=100)
    assert process.returncode == status, out + err
    return out, err


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "train.py"
        path.write_text(TRAINER + textwrap.dedent(body))
        return path

    return write


def test_unmodified_code_gets_the_ring_its_size_and_a_report_at_exit(script):
    path = script("""
        import multiprocessing, os, sys
        multiprocessing.set_start_method("fork")
        print(train(3), train(5, num_workers=2), train(num_workers=0))
        if os.fork() == 0:
            sys.exit()  # It must not repeat the reports.
        os.wait()
        raise SystemExit(7)
    """)
    out, err = run("--ring-bytes", "8MiB", "--stats", sys.executable, path, status=7)
    assert out == "ring ring stock\n"
    assert err.count(ANNOUNCEMENT) == 1
    reports = re.findall(
        r"shmloader: DataLoader of Patterns, (.*) \(loader (\d) of 3, in train at train.py:\d+\)\n"
        r" +transport +(\w+)\n +batches +(\d+).*\n(?: +memory +(\d+) MiB)?",
        err,
    )
    assert reports == [
        ("1 worker, 12 samples, batches of 4", "1", "ring", "3", "8"),
        ("2 workers, 20 samples, batches of 4", "2", "ring", "5", "16"),
        ("no workers, 12 samples, batches of 4", "3", "stock", "3", ""),
    ], err


ENDINGS = {
    "default": ("time.sleep(100)", -signal.SIGTERM, 1),
    "sent to itself": ("os.kill(os.getpid(), 15); os._exit(0)", -signal.SIGTERM, 1),
    "blocked once it has come": (
        "signal.pthread_sigmask(signal.SIG_BLOCK, [15]); libc = ctypes.CDLL(None); "
        "libc.sigsuspend(bytes(128)); time.sleep(100)",
        -signal.SIGTERM,
        1,
    ),
    "handled": ("signal.signal(15, lambda *_: sys.exit(9)); time.sleep(100)", 9, 1),
    "stuck in C": ("ctypes.PyDLL(None).system(b'kill $PPID; sleep 100')", -signal.SIGTERM, 0),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_sigterm_ends_the_job_as_usual_after_one_report_for_remade_loaders(ending, script):
    last_line, status, reports = ENDINGS[ending]
    path = script(f"""
        import ctypes, os, signal, subprocess, sys, time
        for _ in range(3):
            train(multiprocessing_context="fork")
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if {reports}:
            subprocess.Popen("sleep 0.3; kill $PPID", shell=True)
        {last_line}
    """)
    with started("--stats", sys.executable, path) as process:
        assert process.wait(60) == status
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        err = process.stderr.read()
    assert len(re.findall(r"made 3 times\)\n.*\n +batches +9 ", err)) == reports, err


@pytest.mark.parametrize(("env", "name"), [({}, "t.json"), ({"RANK": "3"}, "t.rank3.json")])
def test_a_trace_has_a_lane_for_the_trainer_and_each_worker(env, name, script, tmp_path):
    path = script("train(200, num_workers=2, multiprocessing_context='fork'), train(num_workers=0)")
    run("--trace", "t.json", sys.executable, path, cwd=tmp_path, env=environment(**env))
    assert [file.name for file in tmp_path.glob("*.json")] == [name]
    events = json.loads((tmp_path / name).read_text())
    lanes = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    spans = [it for it in events if it["ph"] == "X"]
    counts = collections.Counter((it["pid"], lanes[it["tid"]], it["name"]) for it in spans)
    assert counts[1, "worker 0", "samples"] == counts[1, "worker 1", "collate"] == 100
    assert (counts[1, "trainer", "step"], counts[2, "trainer", "samples"]) == (200, 3)
    for lane in lanes:
        ends = []  # Of the spans that are open. A viewer needs them to nest.
        for span in sorted(
            (it for it in spans if it["tid"] == lane), key=lambda it: (it["ts"], -it["dur"])
        ):
            ends = [end for end in ends if end > span["ts"]]
            assert all(span["ts"] + span["dur"] <= end for end in ends), span
            ends.append(span["ts"] + span["dur"])


def test_a_seed_fixes_the_draws_of_unmodified_code(script):
    path = script("""
        import multiprocessing
        from torch.utils.data import DataLoader
        from support.draws import Draws, epochs, seeded
        multiprocessing.set_start_method("fork")
        expected = epochs(seeded(shuffle=False, seed=7))
        print([epochs(DataLoader(Draws(), 4, num_workers=n)) == expected for n in (0, 2)])
    """)
    assert run("--seed", "7", sys.executable, path)[0] == "[True, True]\n"


def test_child_interpreters_get_the_ring_and_it_is_said_once(script):
    path = script("""
        import multiprocessing, subprocess, sys

        def rank():
            multiprocessing.set_start_method("fork", force=True)
            print(train(), flush=True)

        if __name__ == "__main__" and sys.argv[1:]:
            rank()
        elif __name__ == "__main__":
            subprocess.run([sys.executable, __file__, "child"], check=True)
            child = multiprocessing.get_context("spawn").Process(target=rank)
            child.start()
            child.join()
            print("torch" in sys.modules)
    """)
    out, err = run("sh", "-c", '"$@"; exit', "sh", sys.executable, path)
    assert (out, err) == ("ring\nring\nFalse\n", ANNOUNCEMENT)


def test_the_start_method_that_the_code_chose_is_kept(script):
    # The spawned worker meets shmloader before torch, as this script imports it late.
    path = script("""
        import multiprocessing
        forked = False

        def tell(worker):
            print("forked" if forked else "spawned", flush=True)

        if __name__ == "__main__":
            import torch
            forked = True
            torch.utils.data.DataLoader([], num_workers=1).multiprocessing_context
            multiprocessing.set_start_method("spawn")
            print(train(worker_init_fn=tell), flush=True)
            print(train(worker_init_fn=tell, multiprocessing_context="fork"))
    """)
    out, err = run(sys.executable, path)
    assert (out.split(), err) == (["spawned", "ring", "forked", "ring"], ANNOUNCEMENT)


@pytest.mark.parametrize("first", ["shmloader._api.context", "shmloader._codec.pickler"])
def test_a_process_that_reaches_torch_through_shmloader(script, first):
    """As one does that unpickles something of ours."""
    path = script(f"import {first}\nprint(train(multiprocessing_context='fork'))")
    assert run(sys.executable, path) == ("ring\n", ANNOUNCEMENT)


def test_nothing_is_imported_or_said_where_torch_is_not_used():
    code = """
import importlib.util, sys
assert importlib.util.find_spec("torch")
print([name for name in ("torch", "numpy", "shmloader") if name in sys.modules])
"""
    assert run("--stats", sys.executable, "-c", code) == ("[]\n", "")


@pytest.mark.parametrize("runs", [(), RUN], ids=["once", "nested"])
def test_an_existing_sitecustomize_still_runs(tmp_path, runs):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\nMINE = True\n"
    )
    env = environment()
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    code = "import sys, sitecustomize; print(sys.runs, sitecustomize.MINE)"
    assert run(*runs, sys.executable, "-c", code, env=env) == ("1 True\n", "")


def test_an_interpreter_without_shmloader_says_so_and_carries_on(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch.py").write_text("NAME = 'a stand-in'")
    only_our_hook = 'PYTHONPATH="${PYTHONPATH%%:*}" exec "$@"'
    command = (tmp_path / "other/bin/python", "-c", "import torch; print(torch.NAME)")
    out, err = run("sh", "-c", only_our_hook, "sh", *command, cwd=tmp_path)
    assert out == "a stand-in\n"
    assert "stays on the stock transport: No module named 'shmloader'" in err


@pytest.mark.parametrize("separator", [(), ("--",)])
def test_arguments_and_streams_reach_the_command_untouched(separator):
    code = "import json, sys; print(json.dumps([sys.stdin.read(), *sys.argv[1:]]))"
    arguments = ["--stats", "--", "-h", "a b", "", "$HOME"]
    out, _ = run(*separator, sys.executable, "-c", code, *arguments, stdin="typed")
    assert json.loads(out) == ["typed", *arguments]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_commands_handler(number):
    code = f"""
import signal, sys, time
signal.signal({int(number)}, lambda number, frame: sys.exit(100 + number))
print("ready", flush=True)
for _ in range(600):
    time.sleep(0.1)
"""
    with started(sys.executable, "-c", code) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(30) == 100 + number


@pytest.mark.parametrize("name", ["KILL", "TERM", "PIPE"])
def test_death_by_a_signal_is_the_exit_status(name):
    status = -signal.Signals[f"SIG{name}"]
    assert run("sh", "-c", f"kill -{name} $$; echo survived", status=status) == ("", "")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((), 2, "give a command"),
        (("--stats", "--"), 2, "give a command"),
        (("--ring-bytes", "lots", "true"), 2, "'lots'"),
        (("--trace", "absent/t.json", "true"), 2, "cannot write"),
        (("./absent",), 127, "cannot run ./absent: No such file"),
        (("",), 2, "give a command"),
        (("train.py",), 127, "Did you mean: python train.py"),
        (("./train.py",), 126, "Permission denied"),
    ],
)
def test_a_command_that_cannot_run(tmp_path, arguments, status, message):
    (tmp_path / "train.py").touch()
    _, err = run(*arguments, status=status, cwd=tmp_path)
    assert message in err and "Traceback" not in err
