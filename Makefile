PYTHON ?= python3
BIN := .venv/bin
COMPILERS := g++ cmake ninja-build ccache
CXX_FILES = $(shell find csrc tests/cpp -name '*.cpp' -o -name '*.h') $(wildcard examples/*.c tests/support/*.c tests/support/*/*.cpp)
# Most tests keep one core busy, so two run at a time, and their idle threads must not spin.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal
QUICK_TESTS := tests/device/test_device.py tests/device/test_steps.py tests/cpu/test_math.py \
  tests/programs/test_parity_cases.py::test_on_the_device tests/programs/test_manual.py

.PHONY: demo check test test-long test-older test-gpu lint docs format bench conformance \
  architectures packaged-families fuzz h100 soak sanitize wheel check-packages check-versions compare-plans tools build clean

demo: tools
	scripts/install.sh bench
	$(BIN)/python examples/demo.py

check: build
	scripts/install_packages.sh clang-format-22
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	clang-format-22 --dry-run --Werror $(CXX_FILES)
	build/lazuli_tests --gtest_brief=1
	$(PYTEST) $(QUICK_TESTS)

test: build
	build/lazuli_tests --gtest_brief=1
	$(PYTEST) -m 'not long'

test-long: build
	$(PYTEST) -m long

test-older: build
	scripts/test_older_libraries.sh

compare-plans: build
	$(BIN)/python scripts/compare_plans.py $(ARGS)

test-gpu: build
	$(BIN)/python -m pip install --quiet 'jax[cuda13]'
	JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest tests/xla

h100: build
	JAX_PLATFORMS=cpu PYTHONPATH=tests $(BIN)/python -m support.h100 $(ARGS)

soak: build
	PYTHONPATH=tests $(BIN)/python -m support.soak

sanitize: build
	scripts/sanitize.sh

# FOR is a Python that has the PyTorch which the wheel is for.
FOR ?= $(BIN)/python
wheel: .venv/installed
	scripts/install_packages.sh cmake ninja-build ccache
	scripts/build_wheel.sh $(FOR) dist

check-packages: tools
	rm -f dist/torch_lazuli-*.whl
	$(MAKE) wheel
	scripts/check_packages.sh $(PYTHON)

check-versions: tools
	scripts/check_versions.sh $(ARGS)

bench: build
	$(BIN)/python -m lazuli.bench $(ARGS)

conformance: build
	PYTHONPATH=tests $(BIN)/python -m support.conformance --docs docs/operators.md
	JAX_PLATFORMS=cpu PYTHONPATH=tests $(BIN)/python -m support.exported_samples

architectures: build
	PYTHONPATH=tests $(BIN)/python -m support.architectures $(ARGS)

packaged-families: build
	$(BIN)/python -m pip install --quiet timm
	PYTHONPATH=tests $(BIN)/python -m support.packaged_families $(ARGS)

fuzz: build
	PYTHONPATH=tests $(BIN)/python -m support.fuzzer $(ARGS)

lint: build
	scripts/install_packages.sh clang-format-22 clang-tidy-22 libomp-22-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	clang-format-22 --dry-run --Werror $(CXX_FILES)
	cmake -S . -B build/lint -G Ninja -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
	  -DLAZULI_TESTS=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON >/dev/null
	run-clang-tidy-22 -p build/lint -config-file .clang-tidy -quiet -j $$(nproc)

docs: build
	$(BIN)/mkdocs build --quiet

format: .venv/installed
	scripts/install_packages.sh clang-format-22
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	clang-format-22 -i $(CXX_FILES)

build: tools
	scripts/install_packages.sh libgtest-dev pkg-config g++-aarch64-linux-gnu qemu-user
	scripts/install.sh dev -Ccmake.define.LAZULI_TESTS=ON -Ccmake.define.LAZULI_UNITY=OFF

tools: .venv/installed
	scripts/install_packages.sh $(COMPILERS)
	scripts/install_llvm.sh

.venv/installed: pyproject.toml
	scripts/make_environment.sh $(PYTHON) $(COMPILERS)
	touch $@

clean:
	rm -rf build
