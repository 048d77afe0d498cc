# Every target sets up what it needs in .venv. Use `make PYTHON=python3.12 ...` for another Python.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint bench

demo: .venv/installed
	$(BIN)/mindsd generate --output demo.mp4 --overwrite

test: .venv/installed-dev
	$(BIN)/pytest -q

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/mindsd bench

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard ops/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
