PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/core
	mkdir -p build
	$(BIN)/pmuscope record --force -o build/demo.pmu -- \
		sh -c 'tar czf build/demo.tgz .venv/lib/python*/site-packages/numpy && gzip -t build/demo.tgz'
	$(BIN)/pmuscope report build/demo.pmu

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# `make bench` runs the headline. BENCH names other scripts in benchmarks/.
BENCH ?= headline
bench: .venv/dev
	$(BIN)/python -m compileall -q src
	set -e; for name in $(BENCH); do $(BIN)/python benchmarks/$$name.py; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@
