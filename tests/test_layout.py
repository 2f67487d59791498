"""The layers of docs/architecture.md: each folder uses only those before it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import shmloader

ROOT = Path(__file__).parents[1]
PACKAGE = Path(shmloader.__file__).parent
NATIVE_LAYERS = ["os", "ipc", "batch", "python"]
PYTHON_LAYERS = [
    *("", "_os", "_compat", "_codec", "_dataset", "_shared", "_seeding", "_device", "_worker"),
    *("_start", "_pool", "_stats", "_recovery", "_loader", "_api", "_cli"),
]
# Not the system's: Python, its libraries and the compiler supply these.
LIBRARY_HEADER = re.compile(r"Python\.h|(pybind11|numpy)/.*|emmintrin\.h")
# These have no ".h", as C++'s own headers do not, but they bring the system's calls with them.
SYSTEM_IN_DISGUISE = {"csignal", "cerrno"}


def includes():
    for layer in NATIVE_LAYERS:
        for path in (ROOT / "csrc" / layer).rglob("*.[ch]*"):
            for bracket, name in re.findall(r'#\s*include\s*([<"])([^>"]*)', path.read_text()):
                yield layer, path, bracket, name


def test_no_system_header_is_outside_the_os_sources():
    found = {
        path.relative_to(ROOT / "csrc").parent.as_posix()
        for _, path, bracket, name in includes()
        if bracket == "<"
        and (name in SYSTEM_IN_DISGUISE or ("." in name and not LIBRARY_HEADER.fullmatch(name)))
    }
    systems = "posix", "linux", "portable", "stand_in", "darwin", "windows"
    assert found == {f"os/{name}" for name in systems}


def test_includes_run_one_way():
    for layer, path, bracket, name in includes():
        if bracket == '"':
            assert NATIVE_LAYERS.index(name.partition("/")[0]) <= NATIVE_LAYERS.index(layer), path
        elif layer != "python":
            assert not name.startswith(("Python", "pybind11", "numpy")), path


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, all that it imports, anywhere in its text."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py*")
        if path.suffix != ".pyc"
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module].update(name if name in paths else node.module for name in names)
    # These two only export the public names and start the command line.
    del graph["shmloader"], graph["shmloader.__main__"]
    return graph


def layer_of(module):
    folder = [*module.split("."), "_api"][1]
    return PYTHON_LAYERS.index(folder if folder in PYTHON_LAYERS else "")


def test_imports_run_one_way(imports):
    for module, used in imports.items():
        for name in used:
            if name.partition(".")[0] == "shmloader":
                assert layer_of(name) <= layer_of(module), f"{module} imports {name}"
    graphlib.TopologicalSorter(imports).prepare()  # Raises if there is a cycle.


def test_the_library_reaches_the_system_through_its_os_layer(imports):
    for module, used in imports.items():
        if not module.startswith(("shmloader._os", "shmloader._cli")):
            assert not used & {"resource", "select", "fcntl"}, module
            inner = [name for name in used if re.match(r"shmloader\._os\.(?!backing)", name)]
            assert not inner, module
