PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-lowest lint benchmark gpu-check

demo: .venv/demo.stamp
	$(BIN)/sensord demo $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

test-lowest: | $(BIN)/python
	$(BIN)/python -m venv --clear .venv/lowest
	$(BIN)/python tests/support/lower_bounds.py > .venv/lowest/constraints.txt
	.venv/lowest/bin/pip install --quiet --constraint .venv/lowest/constraints.txt --editable '.[demo,train,test]'
	.venv/lowest/bin/pytest $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

benchmark: .venv/benchmark.stamp
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: .venv/gpu.stamp
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sensord needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[demo]'
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[demo,train,dev]'
	command -v chromium || $(BIN)/playwright install --only-shell chromium || echo "No Chromium: the browser tests will skip."
	touch $@

.venv/benchmark.stamp: .venv/dev.stamp
	$(INSTALL) '.[benchmark]'
	touch $@

.venv/gpu.stamp: .venv/dev.stamp
	$(INSTALL) '.[cuda,benchmark]'
	touch $@
