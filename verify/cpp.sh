#!/bin/sh
# Builds and runs the C++ tests under ThreadSanitizer, then under AddressSanitizer and UBSan.
# Where Clang is installed, it then builds them optimised, which shows faults that GCC does not.
# Arguments go to ctest, for example: verify/cpp.sh -R arena
set -eu
cd "$(dirname "$0")/.."

export TSAN_OPTIONS="halt_on_error=1 ${TSAN_OPTIONS:-}"
jobs=$(nproc)

# NAME, a compiler, its flags, and arguments for ctest.
check() {
  build=build/cpp-$1 compiler=$2 flags=$3
  shift 3
  echo "== $compiler $flags"
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSHMLOADER_TESTS=ON -DSHMLOADER_WERROR=ON \
    -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CXX_FLAGS="$flags"
  cmake --build "$build" -j "$jobs"
  (cd "$build" && ctest -j "$jobs" --output-on-failure --no-tests=error "$@")
}

checked="-Og -g1 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all"
check thread "${CXX:-g++}" "$checked -fsanitize=thread" "$@"
check address "${CXX:-g++}" "$checked -fsanitize=address,undefined" "$@"
if command -v clang++ >/dev/null; then
  check clang clang++ -O2 "$@"
else
  echo "== clang++ is not installed, so the tests were not run under it"
fi
