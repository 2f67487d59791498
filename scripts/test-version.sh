#!/usr/bin/env bash
# Builds a wheel from the sdist and runs the Python tests on it, outside the checkout.
#
#   scripts/test-version.sh 3.12 torch==2.9.1 numpy
#
# Python comes from conda-forge. torch from PyPI brings several GB of CUDA, so each environment is
# kept, under build/. PYTEST_ADDOPTS picks tests.
set -euo pipefail
cd "$(dirname "$0")/.."
if (($# < 2)); then
  echo "usage: $0 PYTHON_VERSION REQUIREMENT..." >&2
  exit 2
fi
version=$1
shift

prefix=$PWD/build/versions/$version
python=$prefix/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

[ -e "$python" ] || micromamba create -qy -r build/mamba -p "$prefix" -c conda-forge "python=$version"
.venv/bin/pip install --quiet uv
uv() { .venv/bin/uv "$@" --quiet --python "$python"; }
_SHMLOADER_NEEDS_MODULE=1 uv build --out-dir "$work" -Ccmake.define.SHMLOADER_DEVELOPMENT=ON
uv pip install --compile-bytecode --upgrade --reinstall-package shmloader "$@" mypy scikit-build-core pybind11 cmake ninja \
  "$(echo "$work"/*.whl)[test]"

cp -r tests examples verify scripts cmake CMakeLists.txt pyproject.toml ./*.md docs csrc "$work"
export _SHMLOADER_CHECKOUT=$PWD
cd "$work"
"$python" -c 'import sys, numpy, torch; print(sys.version, torch.__version__, numpy.__version__)'
PATH=$prefix/bin:$PATH pytest -q -n 3
