#!/bin/sh
# Checks each model exhaustively with Spin, then checks that each of its broken variants fails.
set -eu
cd "$(dirname "$0")/.."
mkdir -p build/model
cp verify/*.pml build/model
cd build/model

search() {
  spin -DFAULT="$1" -a "$model.pml"
  "${CC:-cc}" -w -DSAFETY -o pan pan.c
  ./pan -m100000 >report || true
}

fail() {
  cat report
  echo "$1" >&2
  exit 1
}

# A model, and its broken variants.
check() {
  model=$1
  shift
  search NONE
  grep -q 'errors: 0$' report || fail "the $model is wrong"
  if grep -q -e 'too small' -e 'not completed' report; then fail "the search was cut short"; fi
  echo "$model: no fault in $(awk '/states, stored/ { print $1 }' report) states"
  for fault; do
    search "$fault"
    grep -q -e '^pan:1: invalid end state' -e '^pan:1: assertion violated' report ||
      fail "the model does not notice $fault"
    echo "$fault: fails, as it should"
  done
}

check handshake NO_RECHECK_IN_READER NO_RECHECK_IN_WRITER RECHECK_BEFORE_FLAG
check board NO_CHECK_AFTER_READING PIECE_FREED_AT_ONCE CLAIM_BEFORE_ENTERING SETTLE_BEFORE_PIECE
