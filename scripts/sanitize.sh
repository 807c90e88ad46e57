#!/bin/sh
# Runs the C++ tests, which fuzz the reader of packages, and the fuzzer under the address and
# undefined-behaviour sanitizers, and threads that share the caches, and run kernels in teams, under
# the thread sanitizer.
set -eu
python=$PWD/.venv/bin/python

# Leaves a package with the instrumented extension in $folder/package.
build() {
  folder=$PWD/build/$1
  cmake -S . -B "$folder" -G Ninja -DPython_EXECUTABLE="$python" -DLAZULI_TESTS=ON \
    -DLAZULI_SANITIZE="$2" >/dev/null
  cmake --build "$folder" -j "$(nproc)"
  rm -rf "$folder/package"
  cp -r src "$folder/package"
  cp --remove-destination "$folder"/_C.*.so "$folder/_build.py" "$folder/package/_lazuli"
  install -D -t "$folder/package/lazuli_runtime/lib" "$folder/liblazuli.so"
  cp "$folder/_installed.py" "$folder/package/lazuli_runtime"
  runtime="$(c++ -print-file-name="lib$1.so") $(c++ -print-file-name=libstdc++.so)"
}

# -S keeps the editable install's import hook, and so the ordinary extension, out of the way.
run_python() {
  packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  setarch -R env LD_PRELOAD="$runtime" LAZULI_CACHE_DIR= \
    PYTHONPATH="$folder/package:tests:$packages" "$python" -S "$@"
}

# LLVM's archives are not instrumented, so its headers must not poison memory.
export ASAN_OPTIONS=allow_user_poisoning=0:detect_container_overflow=0
build asan address,undefined
LAZULI_FORGED_PACKAGES=30000 setarch -R "$folder/lazuli_tests" --gtest_brief=1
# Python and PyTorch do not free everything at exit.
export ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0
run_python -m support.fuzzer --count 1000

# Nor is OpenMP: executor/openmp.cpp shows the sanitizer how its threads start and end.
export TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1 OMP_NUM_THREADS=3
build tsan thread
setarch -R "$folder/lazuli_tests" --gtest_brief=1 --gtest_filter='Threads.*'
run_python -m support.contention
