PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-lowest test-firefox test-arm test-windows lint bench fuzz op-db zoo

demo: .venv/examples.installed
	$(BIN)/python examples/mnist.py build/demo

# Each core has a worker already, so NumPy's and PyTorch's threads would only spin against each other.
test: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

# These use every package that users install. The manual's examples train, report costs, start MPI and go through ONNX.
LOWEST_TESTS := \
	tests/tapegraph/test_manual.py \
	tests/tapegraph/files \
	$(addprefix tests/cli/test_,main.py run.py train.py fine_tuning.py import.py export.py tables.py) \
	tests/runtime/cuda/test_sessions.py::test_training_follows_the_reference_and_repeats_bit_for_bit

# The kernel cache starts empty, as a cached kernel would leave the compilers untested.
test-lowest: .venv-lowest/installed
	rm -rf .venv-lowest/kernels
	OMP_NUM_THREADS=1 TAPEGRAPH_CACHE="$(CURDIR)/.venv-lowest/kernels" .venv-lowest/bin/python -m pytest -n 2 $(LOWEST_TESTS)

# Playwright 1.66 sends a command that Firefox ESR 153 lacks, so this takes an older one.
test-firefox: .venv/dev.installed
	$(BIN)/python -m pip install --quiet --upgrade --target build/playwright playwright==1.62.0
	PYTHONPATH=build/playwright PAGE_BROWSER=firefox-esr $(BIN)/python -m pytest tests/tapegraph/reports/test_page.py

# The conformance suite, the vector code, and training that must give what x86-64 Linux gave. The GPU emulator is left out.
PLATFORM_TESTS ?= tests/conformance tests/runtime/cpu/test_functions.py tests/released/test_released.py -k "not cuda"

test-arm test-windows: test-%: build/%/python
	TAPEGRAPH_CACHE="$(CURDIR)/build/$*/kernels" $< -m pytest $(PLATFORM_TESTS)
	TAPEGRAPH_CACHE="$(CURDIR)/build/$*/kernels" $< -m tapegraph.cli devices --check

build/arm/python build/windows/python: build/%/python: pyproject.toml .ci/platforms/install-% .ci/platforms/install-wheels
	rm -rf $(@D)
	PYTHON=$(PYTHON) .ci/platforms/install-$* $(@D)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" sh .ci/typecheck

bench: .venv/peers.installed
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.generation
	$(BIN)/python -m benchmarks.lengths
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.memory_limit
	$(BIN)/python -m benchmarks.estimates

op-db: .venv/dev.installed .venv/peers.installed
	$(BIN)/python -m tests.op_db

zoo: .venv/zoo.installed
	$(BIN)/python -m tests.zoo

FUZZ_SECONDS ?= 60

fuzz: .venv/fuzz.installed
	mkdir -p build/fuzz
	for target in header_bytes header_values commands plans runs; do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/$$target- || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The CUDA compiler is large: the demo takes it only where there is a driver. The tests
# take it on any Linux, where they run the kernels on an emulator.
EXTRAS_examples := examples$(if $(shell command -v nvidia-smi),$(shell echo ,cuda))
CUDA_ON_LINUX := $(if $(filter Linux,$(shell uname -s)),$(shell echo ,cuda))
EXTRAS_dev := dev,examples,mpi,tables$(CUDA_ON_LINUX)
EXTRAS_peers := peers
EXTRAS_zoo := zoo
EXTRAS_fuzz := dev,fuzz

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@

.venv-lowest/installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet packaging pytest pytest-xdist
	$(@D)/bin/python .ci/lowest.py images,mpi,onnx,tables$(CUDA_ON_LINUX) > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --only-binary :all: --requirement $(@D)/lowest.txt --editable .
	touch $@
