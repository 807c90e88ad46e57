#!/bin/sh
# Makes .venv from the given Python, with what is needed to build Lazuli.
set -eu
python=$1

if ! "$python" -c 'import ensurepip, os, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null; then
  "$(dirname "$0")/install_packages.sh" python3-venv python3-dev
fi

echo "Installing PyTorch (about 6 GB) and the other Python packages into .venv"
"$python" -m venv .venv
.venv/bin/python -m pip install --quiet --upgrade pip
.venv/bin/python -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' |
  .venv/bin/python -m pip install --quiet --requirement /dev/stdin
