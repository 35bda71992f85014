#!/bin/sh
# Rewrites the golden files from what the code does now. Read `git diff` afterwards.
#   update.sh            all of them
#   update.sh launchers  only those that need no engine
set -eu
cd "$(dirname "$0")/../.."
UPDATE_GOLDEN=1 tests/lab/lab tool pytest -q tests/unit/test_launchers.py
[ "${1-}" != launchers ] || exit 0

# The lab may run on a copy of the checkout, so the files come back as an archive.
archive=$(mktemp)
trap 'rm -f "$archive"' EXIT
tests/lab/lab run sh -c 'UPDATE_GOLDEN=1 pytest -q tests/e2e/test_engine_requests.py >&2 &&
  tar -cf - tests/golden/engine-*.txt' >"$archive"
tar -xof "$archive"
