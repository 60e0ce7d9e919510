# Each target sets up .venv by itself. Set PYTHON to choose the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := PYTHONDONTWRITEBYTECODE= $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
TREE := build/tree

.PHONY: demo test test-long lint installs clean

demo: $(VENV)/installed
	$(BIN)/byways demo rl

test: $(VENV)/installed-dev
	$(PYTEST) --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m 'not long'

# One at a time, since each of these fills two cores.
test-long: $(VENV)/installed-dev
	$(PYTEST) -m long

# mypy and import-linter need the folders where they are installed: inside the package.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TREE) && mkdir -p $(TREE)/byways
	ln -s $(abspath $(wildcard byways/*) actors cluster examples programs) $(TREE)/byways
	cd $(TREE) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache --package byways
	cd $(TREE) && $(abspath $(BIN))/lint-imports --no-logo $(CURDIR)/pyproject.toml --no-cache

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
