PYTHON ?= python3
BIN := .venv/bin
CXX_FILES = $(shell find csrc tests/cpp -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-gpu lint format bench conformance architectures fuzz soak sanitize wheel \
  check-packages build clean

demo: build
	$(BIN)/python examples/demo.py

test: build
	build/lazuli_tests --gtest_brief=1
	$(BIN)/python -m pytest

test-gpu: build
	$(BIN)/python -m pip install --quiet 'jax[cuda13]>=0.10.2,<0.11'
	JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest tests/xla

soak: build
	PYTHONPATH=tests $(BIN)/python -m support.soak

sanitize: build
	scripts/sanitize.sh

wheel: build
	rm -f dist/torch_lazuli-*.whl
	$(BIN)/python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist . \
	  -Cbuild-dir=build/wheel

check-packages: wheel
	scripts/check_packages.sh $(PYTHON)

bench: build
	$(BIN)/python -m lazuli.bench $(ARGS)

conformance: build
	PYTHONPATH=tests $(BIN)/python -m support.conformance --docs docs/operators.md

architectures: build
	PYTHONPATH=tests $(BIN)/python -m support.architectures $(ARGS)

fuzz: build
	PYTHONPATH=tests $(BIN)/python -m support.fuzzer $(ARGS)

lint: build
	scripts/install_packages.sh clang-format-22 clang-tidy-22 libomp-22-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	clang-format-22 --dry-run --Werror $(CXX_FILES)
	run-clang-tidy-22 -p build -quiet -j $$(nproc) '/(csrc|tests/cpp)/'

format: .venv/installed
	scripts/install_packages.sh clang-format-22
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	clang-format-22 -i $(CXX_FILES)

build: .venv/installed
	scripts/install_packages.sh g++ cmake ninja-build ccache llvm-22-dev lld-22 libzstd-dev \
	  zlib1g-dev libgtest-dev
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[dev]' \
	  -Cbuild-dir=build -Ccmake.define.LAZULI_TESTS=ON

.venv/installed: pyproject.toml
	scripts/make_environment.sh $(PYTHON)
	touch $@

clean:
	rm -rf build
