#!/bin/bash
# Builds Lazuli and installs it into .venv, with the given extras, showing the progress.
# Further arguments go to pip.
set -euo pipefail
extras=$1
shift
mkdir -p build
echo "Building Lazuli. The first time takes a few minutes; the whole log is build/install.log"
if ! .venv/bin/python -m pip install --verbose --no-build-isolation \
  --editable ".[$extras]" -Cbuild-dir=build "$@" 2>&1 | tee build/install.log |
  sed -u -n -E 's/^ *(\[[0-9]+\/[0-9]+\]).* [^ ]*\/([^ ]+)$/\1 \2/p; /^Collecting/s/ \(from.*//p'; then
  tail -n 60 build/install.log
  exit 1
fi
