"""Installing succeeds wherever Python runs, and the module exports one name."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from shmloader import _core

# scripts/test-version.sh runs a copy of the tests, beside which there is no package to build.
ROOT = Path(os.environ.get("_SHMLOADER_CHECKOUT") or Path(__file__).parents[1])
NEEDS_MODULE = "_SHMLOADER_NEEDS_MODULE"


def compiler(tmp_path, script):
    path = tmp_path / "c++"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return {"CXX": str(path)}


def install(tmp_path, *settings, **env):
    flags = "-v", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {name: v for name, v in os.environ.items() if name != NEEDS_MODULE} | env | {"PATH": path}
    command = [sys.executable, "-m", "pip", "install", *flags, *settings, ROOT]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.returncode, re.sub(r"\s+", " ", done.stdout + done.stderr)


CAUSES = {
    "no compiler": (lambda tmp: {"CXX": "/no/such/c++"}, [], "no C++ compiler was found"),
    "GCC 9": (
        lambda tmp: compiler(tmp, 'exec g++ -w -U__GNUC__ -D__GNUC__=9 "$@"'),
        [],
        "it needs GCC 11 or later, and found 9.",
    ),
    "an unknown system": (
        lambda tmp: {},
        ["-Ccmake.define.CMAKE_SYSTEM_NAME=FreeBSD"],
        "it does not know FreeBSD",
    ),
    "a compile error": (
        lambda tmp: compiler(tmp, 'case "$*" in *csrc*) exit 1;; esac; exec g++ "$@"'),
        [],
        "build failed",
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_an_install_that_cannot_build_the_module_succeeds_and_says_so(tmp_path, cause):
    env, settings, reason = CAUSES[cause]
    status, output = install(tmp_path, *settings, **env(tmp_path))
    assert status == 0, output
    assert "installed without its compiled module" in output and reason in output
    assert not list(tmp_path.glob("site/shmloader/_core*.so"))
    code = "from shmloader import _native; print(_native.problem())"
    done = subprocess.run([sys.executable, "-Sc", code], cwd=tmp_path / "site", capture_output=True)
    assert reason in done.stdout.decode(), done.stderr


@pytest.mark.parametrize("cause", ["no compiler", "a compile error"])
def test_our_own_builds_fail_instead(tmp_path, cause):
    assert install(tmp_path, **CAUSES[cause][0](tmp_path), **{NEEDS_MODULE: "1"})[0] != 0


def test_only_the_entry_point_is_exported():
    listing = subprocess.check_output(["nm", "-Dg", "--defined-only", _core.__file__], text=True)
    assert [line.split()[-1] for line in listing.splitlines()] == ["PyInit__core"]


def test_the_torch_of_ngcs_containers_is_accepted():
    needs = map(Requirement, importlib.metadata.requires("shmloader"))
    [torch] = (it.specifier for it in needs if it.name == "torch")
    assert torch.contains("2.4.0a0+f70bd71a48.nv24.06") and not torch.contains("2.3.1")
