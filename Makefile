# Each target sets up the environment that it needs, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
OLDEST_VENV ?= .venv-oldest
CONSTRAINTS ?= constraints.txt
BENCHMARKS := layouts full_shuffle sorted_labels engine filters snappy_speed memory remote scale processes torch_loaders jobs ray_from_torch \
	first_run token_dataset whole_packing tokenize_books tokenize_chat tokenize_dataset
# What uses huggingface_hub and tokenizers, less the test that imports transformers.
HUB_TESTS := tests/storage/test_hub.py tests/text/test_opening.py -k "not every_form"
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(CONSTRAINTS)

# The recipe reads these from the environment, so that the shell takes no part of them for code.
override DATA := $(value DATA)
override TARGET := $(value TARGET)
export DATA TARGET
# Containers often set this. Each of the tests' many processes would then compile rowfeed's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs serve-docs setup test test-oldest setup-oldest test-servers test-gpu check lint pytest bounds fuzz bench bench-all bench-setup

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

# All of `make test` that needs no network. lint and bounds each use one core, so they run together.
check:
	@$(MAKE) --no-print-directory --jobs=2 lint bounds
	@$(MAKE) --no-print-directory pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest:
	$(BIN)/python -m pytest --quiet --numprocesses=3 --dist=loadfile

bounds:
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest --quiet tests/decoder

fuzz: setup
	NUMBA_BOUNDSCHECK=1 $(BIN)/python tests/helpers/fuzzing.py 1000000

bench:
	@$(MAKE) --no-print-directory bench-setup VENV=$(BENCH_VENV)
	$(BENCH_VENV)/bin/python benchmarks/compare.py --chart docs/comparison.svg

bench-all: bench
	@for name in $(BENCHMARKS); do echo "== $$name"; $(BENCH_VENV)/bin/python benchmarks/$$name.py || failed=1; done; exit $${failed:-0}

bench-setup: $(VENV)/.bench

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rowfeed needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) torch
	$(INSTALL) --editable '.[torch]'
	@touch $@

$(VENV)/.docs: pyproject.toml docs/requirements.txt $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable . --requirement docs/requirements.txt
	@touch $@

# megatron-core and TRL ask for more, or for newer libraries, than the parts of them that the tests use.
# Most files of these libraries are never imported, and compiling them all takes minutes.
$(VENV)/.test: $(VENV)/.demo tests/requirements.txt docs/requirements.txt
	$(INSTALL) --no-compile --requirement tests/requirements.txt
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
