#!/bin/sh
# Fuzzes the readers of a segment for so many seconds (default 15). Needs Clang with libFuzzer.
# The corpus, the log and any failing input are left in build/fuzz.
set -eu
cd "$(dirname "$0")/.."

cmake -S . -B build/fuzz -G Ninja --log-level=WARNING -DSHMLOADER_TESTS=ON \
  -DCMAKE_CXX_COMPILER="${CLANGXX:-clang++}" \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
cmake --build build/fuzz -j "$(nproc)" --target fuzz_segment

cd build/fuzz
mkdir -p seeds corpus
csrc/tests/fuzz_segment --write-seeds=seeds
if ! csrc/tests/fuzz_segment -max_total_time="${1:-15}" -timeout=10 corpus seeds 2>log; then
  tail -n 60 log
  exit 1
fi
grep -e INITED -e DONE -e '^Done' log
