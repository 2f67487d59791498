#!/bin/sh
# Builds and runs the C++ tests under ThreadSanitizer, then under AddressSanitizer and UBSan.
# Arguments go to ctest, for example: verify/cpp.sh -R arena
set -eu
cd "$(dirname "$0")/.."

export TSAN_OPTIONS="halt_on_error=1 ${TSAN_OPTIONS:-}"
jobs=$(nproc)

for sanitizers in thread address,undefined; do
  build=build/cpp-${sanitizers%,*}
  echo "== -fsanitize=$sanitizers"
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DSHMLOADER_TESTS=ON -DSHMLOADER_WERROR=ON \
    -DCMAKE_CXX_COMPILER="${CXX:-g++}" \
    -DCMAKE_CXX_FLAGS="-Og -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=$sanitizers -fno-sanitize-recover=all"
  cmake --build "$build" -j "$jobs"
  (cd "$build" && ctest -j "$jobs" --output-on-failure --no-tests=error "$@")
done
