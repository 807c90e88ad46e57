#!/bin/sh
# Installs the wheel, then the last commit from git, into a new environment outside the checkout,
# and runs the README's example with each. Then it adds lazuli-runtime, and removes each in turn.
set -eu
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
awk '/^```python/ { on = 1; next } on && /^```/ { exit } on' "$root/README.md" >example.py
"$1" -m venv env

for source in "$root"/dist/torch_lazuli-*.whl "git+file://$root"; do
  echo "Installing $source"
  env/bin/python -m pip install --quiet "$source"
  PATH=/nowhere LAZULI_CACHE_DIR= env/bin/python example.py
  env/bin/python -m pip uninstall --quiet --yes torch-lazuli
done

cat >write.py <<'END'
import lazuli, torch
lazuli.package(torch.cos, [(torch.zeros(1),)], "model.lazuli")
assert lazuli.load("model.lazuli")(torch.zeros(1)) == 1
END
env/bin/python -m pip install --quiet "$root"/dist/torch_lazuli-*.whl "$root/runtime"
env/bin/python write.py
env/bin/python -m pip uninstall --quiet --yes torch-lazuli
env/bin/python -m lazuli_runtime inspect model.lazuli
env/bin/python -m pip install --quiet "$root"/dist/torch_lazuli-*.whl
env/bin/python -m pip uninstall --quiet --yes lazuli-runtime
env/bin/python write.py
