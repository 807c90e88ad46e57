#!/bin/sh
# Runs the adapters' tests on the oldest releases that docs/libraries.md lists, and on a Transformers
# that is older still. Each set of releases goes in a folder of its own, in front of .venv.
set -eu
# pytest would load the plugins that only the hidden, newer releases have.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_WAIT_POLICY=passive

check() {
  # As the user's site-packages, since generate takes code from anywhere else for the user's own.
  PYTHONUSERBASE=$(mktemp -d)
  export PYTHONUSERBASE
  folder=$(.venv/bin/python -c 'import site; print(site.getusersitepackages())')
  echo "== $1"
  status=0
  .venv/bin/python -m pip install --quiet --no-deps --no-compile --target "$folder" $1 &&
    (cd tests/adapters && PYTHONPATH=$folder ../../.venv/bin/python -m pytest -W ignore $2) || status=1
  rm -rf "$PYTHONUSERBASE"
  return $status
}

for_4="huggingface_hub==0.36.2 tokenizers==0.21.4 kernels==0.9.0 peft==0.14.0 torchao==0.14.0"
for_5="huggingface_hub==1.33.0 tokenizers==0.22.2 kernels==0.12.0 peft==0.18.0 torchao==0.14.0"
for_5="$for_5 httpx==0.29.0 httpcore==1.0.9"
others="diffusers==0.32.2 lightning==2.4.0 safetensors==0.4.3 sentence-transformers==3.0.0"

check "transformers==4.48.0 $for_4 $others" \
  "test_any_transformers.py test_hugging_face.py test_lightning.py test_torchao.py" &
oldest=$!
failed=0
for releases in "4.47.1 $for_4" "5.0.0 $for_5" "5.4.0 $for_5"; do
  check "transformers==$releases" test_any_transformers.py || failed=1
done
wait $oldest
exit $failed
