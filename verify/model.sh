#!/bin/sh
# Checks handshake.pml exhaustively with Spin, then checks that each broken variant deadlocks.
set -eu
cd "$(dirname "$0")/.."
mkdir -p build/model
cp verify/handshake.pml build/model
cd build/model

search() {
  spin -DFAULT="$1" -a handshake.pml
  "${CC:-cc}" -w -DSAFETY -o pan pan.c
  ./pan -m100000 >report || true
}

fail() {
  cat report
  echo "$1" >&2
  exit 1
}

search NONE
grep -q 'errors: 0$' report || fail "the handshake is wrong"
if grep -q -e 'too small' -e 'not completed' report; then fail "the search was cut short"; fi
echo "as written: no deadlock in $(awk '/states, stored/ { print $1 }' report) states"

for fault in NO_RECHECK_IN_READER NO_RECHECK_IN_WRITER RECHECK_BEFORE_FLAG; do
  search $fault
  grep -q '^pan:1: invalid end state' report || fail "the model does not notice $fault"
  echo "$fault: deadlocks, as it should"
done
