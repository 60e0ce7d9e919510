# Each target sets up .venv by itself. Set PYTHON to choose the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := PYTHONDONTWRITEBYTECODE= $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest

.PHONY: demo test test-long lint installs clean

demo: $(VENV)/installed
	$(BIN)/byways demo rl

test: $(VENV)/installed-dev
	$(PYTEST) --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m 'not long'

# One at a time, since each of these fills two cores.
test-long: $(VENV)/installed-dev
	$(PYTEST) -m long

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

installs:
	PYTHON=$(PYTHON) .ci/installs

clean:
	rm -rf $(VENV) build

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Byways needs Python 3.11 or later; run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/installed
