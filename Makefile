# Each target first makes the environment, if it is missing or older than pyproject.toml.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Without npm, the JavaScript is neither tested nor linted.
NPM := $(shell command -v npm)

.PHONY: demo test lint docs

demo: $(VENV)/.installed
	$(BIN)/condgen demo

# The tests' models are too small to gain from threads, so each core takes its own files, in their order:
# a file's fixtures are then made once, and the slow demo starts first.
test: $(VENV)/.installed-dev $(if $(NPM),node_modules)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev docs $(if $(NPM),node_modules)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(if $(NPM),npm run --silent lint)

# Builds the manual and the API reference into build/site. A broken link or docstring is an error.
docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[audio]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed

node_modules: package.json condgen/javascript/package.json
	npm install --no-audit --no-fund
	touch $@
