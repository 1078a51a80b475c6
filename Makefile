# Every target makes .venv and installs what it needs there.
PYTHON ?= python3
VENV ?= .venv
# Tests of the torch backend and against MPI are skipped unless those are installed. To add them:
#   make test PEERS="torch mpi4py"
PEERS ?=
# Many tests wait for a time-out or a slow link, so two workers a core keep it busy.
WORKERS ?= 4
FUZZ_SECONDS ?= 600
# By default all. `python -m fuzz.run --help` lists them.
FUZZ_TARGETS ?=
FAULTS ?= 1000
LINK_FAULTS ?= 100
# torchft 0.2 cannot be imported beside newer releases of OpenTelemetry.
TORCHFT := torchft opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
TORCH_VERSIONS ?= 2.7.1 2.13.0 2.14.1
TORCH_VENVS ?= build/torch

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc src -type f ! -name '*.pyc')
# Python compiles the few modules that are used, once, where pip would compile all of torch.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The requirements under a key of pyproject.toml's [project], one a line.
requirements = $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["project"]$(1), sep="\n")'

.PHONY: demo install peers test test-gpu test-torch lint bench soak sanitize sanitize-address sanitize-thread fuzz

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# With `make -j`, the core compiles while the libraries download.
install: $(VENV)/.installed peers

peers: $(VENV)/.developer
	$(if $(PEERS),$(INSTALL) $(PEERS))

test: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup

# Needs one NVIDIA GPU. To use the torch of an environment that you have, name it in VENV.
test-gpu: $(VENV)/.installed
	$(INSTALL) torch pytest pytest-timeout ml_dtypes
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/python -m pytest tests/gpu
	$(BIN)/python benchmarks/run.py gpu --out build/gpu

# The backend's tests under each version of torch, in an environment of its own. Most take 5 GB.
test-torch: $(addprefix test-torch-,$(TORCH_VERSIONS))

test-torch-%: $(VENV)/.wheel
	test -x $(TORCH_VENVS)/$*/bin/pip || $(PYTHON) -m venv $(TORCH_VENVS)/$*
	$(TORCH_VENVS)/$*/bin/pip install --quiet --no-compile torch==$* $(VENV)/wheel/*.whl \
		expecttest ml_dtypes pytest pytest-timeout pytest-xdist
	$(TORCH_VENVS)/$*/bin/pip install --quiet --no-deps --force-reinstall $(VENV)/wheel/*.whl
	$(TORCH_VENVS)/$*/bin/python -m pytest tests/torch_backend tests/planned/test_planned_group.py

lint: peers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

bench: PEERS = torch mpi4py scikit-learn transformers $(TORCHFT)
bench: install
	$(BIN)/python benchmarks/run.py

soak: install
	PYTHONPATH=tests $(BIN)/python -m runtime.soak --faults $(FAULTS)
	PYTHONPATH=tests $(BIN)/python -m runtime.soak_links --faults $(LINK_FAULTS)

sanitize: sanitize-address sanitize-thread

sanitize-address: CHECKS = address,undefined
sanitize-address: RUNTIME = libasan.so
sanitize-address: TESTS = $(THREADED_TESTS) tests/planning tests/plans tests/shuffle
sanitize-address: SETUP = cp tests/sanitizers/leaks.py $(SITE)/sitecustomize.py
sanitize-thread: CHECKS = thread
sanitize-thread: RUNTIME = libtsan.so
# Under ThreadSanitizer the codec is too slow to be chosen, and descriptors are opened behind a test.
sanitize-thread: TESTS = $(THREADED_TESTS) -k "not much_noise_shrinks and not frees_the_threads"
THREADED_TESTS = tests/runtime tests/coded tests/secure tests/mpi tests/tracing tests/linalg \
	$(addprefix --ignore tests/runtime/,bootstrap discovery test_emulated.py)
SITE = $(abspath build/$@/site)
REPORTS = $(abspath build/$@/reports)
# Needs GCC. Python is not built with the sanitizer, so its run-time library is loaded first.
# ThreadSanitizer needs addresses that are not random, and a long history for its suppressions.
# Every process writes its reports to a file, and any such file fails the run. GCC's UBSan only
# prints, so it aborts, and ASan reports that.
# Up to GCC 13, ASan can misread where a thread's variables are, and its leak check then crashes.
sanitize-address sanitize-thread: install
	cmake -S . -B build/$@ -G Ninja -DALLSUM_SANITIZE=$(CHECKS) -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/$@ --parallel 2
	rm -rf $(SITE) $(REPORTS)
	mkdir $(REPORTS)
	cp -R src $(SITE)
	cp build/$@/_core*.so $(SITE)/allsum
	$(SETUP)
	setarch -R env PYTHONPATH=$(SITE) PYTHONMALLOC=malloc OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=$(RUNTIME)) $$($(CXX) -print-file-name=libstdc++.so)" \
		SANITIZER_REPORTS=$(REPORTS) \
		UBSAN_OPTIONS=log_path=$(REPORTS)/report:abort_on_error=1 \
		ASAN_OPTIONS=log_path=$(REPORTS)/report:handle_abort=1:leak_check_at_exit=0:intercept_tls_get_addr=0 \
		LSAN_OPTIONS=print_suppressions=0:suppressions=$(abspath tests/sanitizers/leak.supp) \
		TSAN_OPTIONS=log_path=$(REPORTS)/report:history_size=7:suppressions=$(abspath tests/sanitizers/thread.supp) \
		$(BIN)/python -m pytest --numprocesses 2 -m "not unsanitized" $(TESTS); \
	status=$$?; ! grep -r "" $(REPORTS) && exit $$status

# Needs Clang with its libFuzzer.
fuzz: $(VENV)/.installed
	$(INSTALL) atheris
	cmake -S . -B build/fuzz -DCMAKE_CXX_COMPILER=clang++ -DALLSUM_FUZZ=ON \
		-DALLSUM_SANITIZE=address,undefined
	cmake --build build/fuzz --parallel 2
	PYTHONPATH=tests $(BIN)/python -m fuzz.run --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

$(VENV)/.tools:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=23.1" scikit-build-core nanobind cmake ninja
	touch $@

# Built with the environment's own tools, so that the next build redoes only what changed.
$(VENV)/.wheel: $(SOURCES) $(VENV)/.tools
	rm -rf $(VENV)/wheel
	$(BIN)/pip wheel --quiet --no-build-isolation --no-deps --wheel-dir $(VENV)/wheel .
	touch $@

$(VENV)/.libraries: pyproject.toml $(VENV)/.tools
	$(call requirements,["dependencies"]) > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

$(VENV)/.developer: $(VENV)/.libraries
	$(call requirements,["optional-dependencies"]["dev"]) > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

$(VENV)/.installed: $(VENV)/.wheel $(VENV)/.libraries
	$(BIN)/pip install --quiet --no-deps --force-reinstall $(VENV)/wheel/*.whl
	touch $@
