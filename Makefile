# Every target sets up what it needs in .venv. Use `make PYTHON=python3.12 ...` for another Python.
PYTHON ?= python3
BIN := .venv/bin
# The oldest versions take 7 GB, so clones share them.
OLDEST ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mindsd-kit/oldest
# One thread a process: the threads of two torch processes would spin against each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard ops/*)

.PHONY: demo test test-quick test-gpu lint bench setup-matrices test-matrices setup-installs test-installs setup-native test-native setup-oldest test-oldest

demo: .venv/installed
	$(BIN)/mindsd generate --output demo.mp4 --overwrite

test: .venv/installed-dev
	$(PYTEST)

test-quick: .venv/installed-dev
	$(PYTEST) -m "not slow and not full"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# For a machine with a GPU. It takes at most eight minutes, and writes gpu-report.json.
test-gpu: .venv/installed-dev
	$(BIN)/python -m tests.support.gpu_report $(FLAGS)

bench: .venv/installed
	$(BIN)/mindsd bench

.venv/installed: $(INSTALL_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: $(INSTALL_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The stages of .ci/full.

setup-matrices setup-installs setup-native: .venv/installed-dev

test-matrices: setup-matrices
	$(PYTEST) -m full

test-installs: setup-installs
	$(BIN)/python -m pytest -q -p tests.support.no_skips tests/install

test-native: setup-native
	$(BIN)/python -m pytest -q -p tests.support.no_skips tests/native

# The project goes in without constraints, as a user's would, and must leave every version as it was.
setup-oldest:
	test -x "$(OLDEST)/bin/pip" || $(PYTHON) -m venv "$(OLDEST)"
	"$(OLDEST)/bin/pip" install --quiet --no-compile --requirement constraints-oldest.txt
	before=$$("$(OLDEST)/bin/pip" freeze --exclude-editable) \
		&& "$(OLDEST)/bin/pip" install --quiet --editable ".[plot]" \
		&& test "$$before" = "$$("$(OLDEST)/bin/pip" freeze --exclude-editable)"

# torch 2.9 comes with a Triton too old for our kernel, and cannot host the tests' pretend NPU.
test-oldest: setup-oldest
	"$(OLDEST)/bin/python" -m pytest -q -rfEs -k "not triton" --ignore tests/kernels/test_npu.py
