# Each target sets up the environment that it needs, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
OLDEST_VENV ?= .venv-oldest
CONSTRAINTS ?= constraints.txt
BENCHMARKS := layouts full_shuffle sorted_labels engine filters memory remote scale processes torch_loaders jobs ray_from_torch \
	groups first_run by_length token_dataset whole_packing media serving tokenize_books tokenize_chat tokenize_dataset
# What uses huggingface_hub and tokenizers, less the test that imports transformers.
HUB_TESTS := tests/storage/test_hub.py tests/text/test_opening.py -k "not every_form"
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(CONSTRAINTS)
# The build tools stay in the environment, so that an import can rebuild the core after a change.
INSTALL_ROWFEED := $(INSTALL) --no-build-isolation
CPP_FILES := $(wildcard src/core/*/*.cpp src/core/*/*.h tests/core/*.cpp tests/core/*.h)

# The recipe reads these from the environment, so that the shell takes no part of them for code.
override DATA := $(value DATA)
override TARGET := $(value TARGET)
export DATA TARGET
# Containers often set this. Each of the tests' many processes would then compile rowfeed's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs serve-docs setup test test-oldest setup-oldest test-servers test-gpu check lint format stubs pytest
.PHONY: test-core test-threads test-arm test-old-x86 fuzz bench bench-all bench-setup

demo: $(VENV)/.demo
	@$(BIN)/python examples/demo.py $${DATA:+"--data=$$DATA"} $${TARGET:+"--target=$$TARGET"}

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

serve-docs: $(VENV)/.docs
	$(BIN)/mkdocs serve

test: setup
	@$(MAKE) --no-print-directory check

setup: $(VENV)/.test

# The lower bounds of pyproject.toml. They are for Python 3.11: some have no wheels for a newer one.
test-oldest: setup-oldest
	@$(MAKE) --no-print-directory pytest VENV=$(OLDEST_VENV)
	PYTHONPATH=$(abspath $(OLDEST_VENV))/without-transformers $(OLDEST_VENV)/bin/python -m pytest --quiet $(HUB_TESTS)

setup-oldest:
	@$(MAKE) --no-print-directory setup $(OLDEST_VENV)/without-transformers VENV=$(OLDEST_VENV) CONSTRAINTS=constraints-oldest.txt

# Needs SeaweedFS's `weed` and Azurite's `azurite-blob` on the PATH.
test-servers: setup
	$(BIN)/python -m pytest --quiet tests/storage/real_servers.py

test-gpu: setup
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "make test-gpu needs a CUDA GPU, and torch finds none.")'
	$(BIN)/python -m pytest --quiet -rs $$(grep -rl --include='test_*.py' 'cuda.is_available' tests)
	$(BIN)/python benchmarks/cuda.py

# All of `make test` that needs no network. lint and test-core run together, since mypy uses one core.
check:
	@$(MAKE) --no-print-directory --jobs=2 lint test-core
	@$(MAKE) --no-print-directory pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy

format:
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

stubs:
	$(BIN)/python -m nanobind.stubgen --quiet --module rowfeed._core --output-file src/rowfeed/_core.pyi

pytest:
	$(BIN)/python -m pytest --quiet --numprocesses=3 --dist=loadfile

# Builds tests/core in a folder of the target's name, with some compiler flags and options for CMake.
define build_checks
	@PATH="$(abspath $(BIN)):$$PATH" cmake -S . -B build/$@ -G Ninja --log-level=WARNING \
		-DROWFEED_CHECKS=ON -DROWFEED_WERROR=$(ROWFEED_WERROR) -DCMAKE_CXX_FLAGS='$(1)' $(2)
	@PATH="$(abspath $(BIN)):$$PATH" MAKEFLAGS= cmake --build build/$@ -- --quiet
endef
SANITIZE := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
# Tracing comparisons would take most of the time, and Parquet has no magic numbers for it to find.
COVERAGE := -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp
CASES := build/cases
FUZZ_RUNS ?= 1000000

test-core: $(CASES)
	$(call build_checks,$(SANITIZE))
	build/$@/check_core $(CASES) 20000

test-threads: $(CASES)
	$(call build_checks,-O1 -g1 -fsanitize=thread)
	build/$@/check_core $(CASES) 0

# These two need qemu-user, and the first also g++-aarch64-linux-gnu.
test-arm: $(CASES)
	$(call build_checks,-O3,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/$@/check_core $(CASES) 2000

test-old-x86: $(CASES)
	$(call build_checks,-O3)
	qemu-x86_64 -cpu qemu64 build/$@/check_core $(CASES) 2000

# Needs clang with libFuzzer. The inputs that it has found stay for the next run.
fuzz: $(CASES)
	$(call build_checks,$(SANITIZE) $(COVERAGE),-DCMAKE_CXX_COMPILER=clang++ -DROWFEED_LIBFUZZER=ON)
	@mkdir -p build/$@/found
	build/$@/fuzz_files -runs=$(FUZZ_RUNS) -timeout=60 -entropic_scale_per_exec_time=1 -artifact_prefix=build/$@/ \
		build/$@/found $(CASES)/inputs

$(CASES): tests/core/write_cases.py | $(VENV)/.core
	rm -rf $@ $@.new
	$(BIN)/python tests/core/write_cases.py $@.new
	@mv $@.new $@

bench:
	@$(MAKE) --no-print-directory bench-setup VENV=$(BENCH_VENV)
	$(BENCH_VENV)/bin/python benchmarks/compare.py --chart docs/comparison.svg

bench-all: bench
	@for name in $(BENCHMARKS); do echo "== $$name"; $(BENCH_VENV)/bin/python benchmarks/$$name.py || failed=1; done; exit $${failed:-0}

bench-setup: $(VENV)/.bench

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rowfeed needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml $(CONSTRAINTS) $(wildcard tools/editable.*) | $(BIN)/python
	$(INSTALL) scikit-build-core nanobind cmake ninja
	@echo "Compiling the core, which takes about a minute."
	$(INSTALL_ROWFEED) --editable .
	@touch $@

$(VENV)/.demo: $(VENV)/.core
	$(INSTALL) torch
	@touch $@

$(VENV)/.docs: $(VENV)/.core docs/requirements.txt
	$(INSTALL) --requirement docs/requirements.txt
	@touch $@

# megatron-core and TRL ask for more, or for newer libraries, than the parts of them that the tests use.
# Most files of these libraries are never imported, and compiling them all takes minutes.
$(VENV)/.test: $(VENV)/.demo tests/requirements.txt docs/requirements.txt
	$(INSTALL_ROWFEED) --no-compile --requirement tests/requirements.txt
	$(INSTALL) --no-compile --no-deps megatron-core trl
	$(BIN)/python tests/helpers/fetch_tokenizers.py
	@touch $@

# transformers cannot be installed beside these two, so they lie in a folder of their own.
$(VENV)/without-transformers: pyproject.toml | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --target $@ \
		huggingface_hub==1.13 tokenizers==0.22.1

$(VENV)/.bench: $(VENV)/.demo benchmarks/requirements.txt
	$(INSTALL) --requirement benchmarks/requirements.txt
	$(INSTALL) --no-deps daft litdata trl
	$(BIN)/python tests/helpers/fetch_tokenizers.py
	@touch $@
