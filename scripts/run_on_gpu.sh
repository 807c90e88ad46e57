#!/bin/bash
# Usage: run_on_gpu.sh [cpu-THREADS] [gpu] [tests]...
# With what scripts/prepare_gpu.sh made, races the CPU back end, races XLA against CUDA, and runs the
# XLA tests. Without a GPU it is a rehearsal: XLA's CPU client, against eager on the CPU.
#
# A stage is short parts that run one at a time. Each leaves its log and figures in RESULTS at once,
# and is not run again unless it failed. No part starts after BUDGET seconds. ONLY is a regular
# expression for the parts' names, and ARGS goes to the benchmark.
set -uo pipefail
python=${PYTHON:-python3}
results=${RESULTS:-dist/results}
cores=$(nproc)
mkdir -p "$results"
if compgen -G 'dist/gpu/*.whl' >/dev/null; then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  "$python" -m pip install --quiet --no-index --no-deps --target "$site" dist/gpu/*.whl || exit
  export PYTHONPATH=$site
fi
export PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false HF_HUB_OFFLINE=1

# The most telling come first.
models=(gpt_train bert_base_infer resnet50_infer llama_generate resnet18_train mobilenet_v2_infer
  minilm_infer t5_generate)
if nvidia-smi -L 2>/dev/null; then
  export JAX_PLATFORMS=cuda
  rivals=(--against cuda --contenders xla_capture,cuda_inductor,cuda_graphs)
  on_gpu=("${models[@]::2}" large_llama_bf16_train "${models[@]:2}")
else
  echo "No GPU: rehearsing with XLA's CPU client"
  export JAX_PLATFORMS=cpu
  rivals=(--contenders xla_capture)
  on_gpu=("${models[@]}")
fi

status=0
part() {
  local name=$1
  shift
  [[ $name =~ ${ONLY:-.} && ! -e $results/$name.done ]] || return 0
  if ((SECONDS >= ${BUDGET:-1000000})); then
    echo "== $name is left for the next run"
    status=1
    return
  fi
  echo "== $name, at $SECONDS s"
  "$@" 2>&1 | tee "$results/$name.log" && touch "$results/$name.done" || status=1
}

# The contenders of one workload warm up together, and are timed once all have.
race() {
  # shellcheck disable=SC2086
  part "$1-$2" "$python" -m lazuli.bench --more --filter "^$2\$" --jobs "$cores" --repeat 3 \
    --json "$results/$1-$2.json" "${@:3}" ${ARGS:-}
}

[ $# -gt 0 ] || set -- cpu-4 cpu-16 gpu tests
"$python" -W ignore -m lazuli doctor | sed '/^$/q' | tee "$results/machine.txt"
for stage in "$@"; do
  case $stage in
    cpu-*)
      for model in "${models[@]}"; do
        race "$stage" "$model" --threads "${stage#cpu-}" --contenders device,capture,onnxruntime
      done ;;
    gpu) for model in "${on_gpu[@]}"; do race gpu "$model" "${rivals[@]}"; done ;;
    tests)
      for file in for_gpus waits xla_backend staying counter_rng xla_operators; do
        part "tests-$file" env OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive "$python" -m pytest \
          "tests/xla/test_$file.py" -m 'not long' --tb=short --numprocesses="$cores" --dist=worksteal
      done ;;
    *) echo "There is no stage $stage: use gpu, tests, or cpu- and a number of threads" && status=1 ;;
  esac
done
exit $status
