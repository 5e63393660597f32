# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_DASK := 2026.7.1
RAPIDS := 26.10.0
NVRTC := 12.9.86
# The PyTorch to test with. Its CPU build is enough, and CONTRIBUTING.md says how to get that one.
TORCH ?= torch==2.13.0
# tests/conftest.py chooses the number of processes; ARGS="-n 0" runs all tests in one. Work
# stealing keeps neighbouring tests together, so they share their clusters.
PARALLEL := --numprocesses auto --dist worksteal
# Many containers set this. Each of the tests' hundreds of processes would then compile every module.
unexport PYTHONDONTWRITEBYTECODE
# An install compiles these, so a change to one installs again.
BUILD_INPUTS := pyproject.toml setup.py $(shell find ccl_session -name '*.pyx' -o -name '*.pxd')

.PHONY: demo test test-fast test-torch lint docs examples test-oldest test-rapids test-asan \
	test-networkx test-cuda wheel bench compiler

demo: $(VENV)/.installed
	$(BIN)/ccl-session demo $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/pytest $(PARALLEL) --ignore tests/pytorch -m "not examples" $(ARGS)

# These tests only compute, and every process has to import the libraries, so two are enough.
test-fast: $(VENV)/.installed-test
	$(BIN)/pytest $(PARALLEL) --numprocesses 2 --ignore tests/pytorch -m fast $(ARGS)

# In one process, because every worker of every cluster has to import PyTorch.
test-torch: $(VENV)/.installed-test $(VENV)/.installed-torch
	$(BIN)/pytest tests/pytorch $(ARGS)

# NetworkX's own tests, of the functions that the backend has.
test-networkx: $(VENV)/.installed-test
	$(BIN)/python -m tests.networkx_suite $(ARGS)

# Always from scratch, because Sphinx warns only about the pages that it reads anew.
docs: $(VENV)/.installed-docs
	rm -rf docs/_build docs/reference
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . docs/_build
	@echo "Open docs/_build/index.html"

examples: $(VENV)/.installed-test $(VENV)/.installed-notebooks $(VENV)/.installed-docs \
		$(VENV)/.installed-torch
	$(BIN)/pytest -m examples tests/test_docs.py tests/test_docstrings.py tests/test_notebooks.py $(ARGS)

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# import-linter reads only .py files, so in a copy the stubs stand for the compiled modules.
	set -e; copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
		cp -R ccl_session pyproject.toml "$$copy"; cd "$$copy"; find . -name '*.so' -delete; \
		for stub in $$(find . -name '*.pyi'); do mv $$stub $${stub%i}; done; \
		$(abspath $(BIN))/lint-imports --no-cache

# The oldest Dask goes in front of the environment's own.
test-oldest: $(VENV)/.installed-test
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest-dask \
		dask==$(OLDEST_DASK) distributed==$(OLDEST_DASK)
	PYTHONPATH=$(abspath $(VENV))/oldest-dask $(BIN)/python -c \
		"import distributed; assert distributed.__version__ == '$(OLDEST_DASK)'"
	PYTHONPATH=$(abspath $(VENV))/oldest-dask $(BIN)/pytest $(PARALLEL) \
		tests/session -k "not ucx" $(ARGS)

# Only the Python code of these packages is used, so their large dependencies are left out.
test-rapids: $(VENV)/.installed-test
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/rapids \
		cugraph-cu13==$(RAPIDS) cuml-cu13==$(RAPIDS) raft-dask-cu13==$(RAPIDS)
	CCL_SESSION_TEST_RAPIDS=$(abspath $(VENV))/rapids $(BIN)/pytest \
		tests/compat/test_rapids_source.py $(ARGS)

# NVRTC needs no GPU. It stays out of the environment, where CuPy would find it.
test-cuda: $(VENV)/.installed-test
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/nvrtc \
		nvidia-cuda-nvrtc-cu12==$(NVRTC)
	CCL_SESSION_TEST_NVRTC=$(abspath $(VENV))/nvrtc $(BIN)/pytest tests/test_cuda_sources.py $(ARGS)

# In a copy of the tree, so that the instrumented modules replace no others.
test-asan: $(VENV)/.installed-test
	set -e; copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
		git ls-files -z | xargs -0 cp --parents -t "$$copy"; cd "$$copy"; \
		CFLAGS=-fsanitize=address $(abspath $(BIN))/python setup.py --quiet build_ext --inplace; \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc $(abspath $(BIN))/python -m pytest \
		--capture=sys tests/test_allocator.py tests/host tests/collectives/test_nonblocking.py tests/ccl/test_streams.py $(ARGS)

# Builds the wheel, and runs the demo from it in a new environment outside this folder. The wheel
# must also have the module that every import of NetworkX loads.
wheel: compiler $(BIN)/python
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	set -e; trial=$$(mktemp -d); trap 'rm -rf "$$trial"' EXIT; \
		$(PYTHON) -m venv "$$trial"; "$$trial/bin/pip" install --quiet dist/*.whl; \
		cd "$$trial"; bin/python -c "import _ccl_session_networkx"; bin/ccl-session demo --workers 2

# The peers bring packages that slow every worker's start, so they live apart.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.installed-bench .venv-bench/.installed-torch
	.venv-bench/bin/python -m benchmarks $(ARGS)

compiler:
	$(if $(shell command -v $(firstword $(CC))),,$(error ccl-session needs a C compiler, and \
		"$(CC)" was not found: install gcc or clang, or set CC))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | compiler $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-torch: $(BUILD_INPUTS) Makefile | compiler $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[torch]" "$(TORCH)"
	touch $@

$(VENV)/.installed-%: $(BUILD_INPUTS) | compiler $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
