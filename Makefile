# Every target makes .venv and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
# Tests of the torch backend and against MPI are skipped unless those are installed. To add them:
#   make test PEERS="torch mpi4py"
PEERS ?=
FUZZ_SECONDS ?= 600
FAULTS ?= 1000

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc src -type f ! -name '*.pyc')

.PHONY: demo test lint bench soak sanitize sanitize-address sanitize-thread fuzz

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.developer
	$(if $(PEERS),$(BIN)/pip install --quiet $(PEERS))
	$(BIN)/pytest --numprocesses 2

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/run.py

soak: $(VENV)/.developer
	PYTHONPATH=tests $(BIN)/python -m runtime.soak --faults $(FAULTS)

sanitize: sanitize-address sanitize-thread

sanitize-address: CHECKS = address,undefined
sanitize-address: RUNTIME = libasan.so
sanitize-thread: CHECKS = thread
sanitize-thread: RUNTIME = libtsan.so
# Python is not built with the sanitizer, so its run-time library is loaded first, and what Python
# keeps until exit would count as leaks. GCC's ThreadSanitizer needs addresses that are not random.
sanitize-address sanitize-thread: $(VENV)/.developer
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --upgrade --target build/$@/site . \
		-C build-dir=build/$@/cmake -C cmake.define.ALLSUM_SANITIZE=$(CHECKS) -C install.strip=false
	setarch -R env PYTHONPATH=$(abspath build/$@/site) OPENBLAS_NUM_THREADS=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=$(RUNTIME)) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 \
		$(BIN)/python -m pytest --numprocesses 2 -m "not unsanitized" \
		--ignore tests/runtime/test_emulated.py tests/runtime tests/linalg

# Needs Clang with its libFuzzer.
fuzz: $(VENV)/.installed
	$(BIN)/pip install --quiet atheris cmake
	cmake -S . -B build/fuzz -DCMAKE_CXX_COMPILER=clang++ -DALLSUM_FUZZ=ON \
		-DALLSUM_SANITIZE=address,undefined
	cmake --build build/fuzz --parallel 2
	cd build/fuzz && ./fuzz_frames -max_total_time=$(FUZZ_SECONDS) -max_len=4096 -len_control=0
	cd build/fuzz && $(BIN)/python ../../tests/fuzz/handshake.py -max_total_time=$(FUZZ_SECONDS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Built with the environment's own tools, so that the next build redoes only what changed.
$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet "pip>=23.1" scikit-build-core nanobind cmake ninja
	$(BIN)/pip install --quiet --no-build-isolation .
	touch $@

$(VENV)/.developer: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-build-isolation ".[dev]"
	touch $@
