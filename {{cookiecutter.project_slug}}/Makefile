# To use an environment of your own: pip install -e ".[dev]", then run the commands below directly.
ifeq ($(OS),Windows_NT) # run make from Git Bash
PYTHON ?= python
BIN = .venv/Scripts
else
PYTHON ?= python3
BIN = .venv/bin
endif

.PHONY: train check test
train: .venv/installed
	$(BIN)/python -m {{ cookiecutter.project_slug }} train $(ARGS)

check: .venv/installed
	$(BIN)/python -m {{ cookiecutter.project_slug }} check $(ARGS)

test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/python -m {{ cookiecutter.project_slug }} schema > config.schema.json
	touch $@
