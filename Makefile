# Each target sets up .venv by itself. Set PYTHON to choose the interpreter,
# and COMPAT_PYTHON for `make compat`, which has environments of its own.
PYTHON ?= python3
COMPAT_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := PYTHONDONTWRITEBYTECODE= $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
COMPAT := .venv-compat
PINS := tests/compat/environments

.PHONY: demo test test-long compat lint installs clean

demo: $(VENV)/installed
	$(BIN)/byways demo rl

test: $(VENV)/installed-dev
	$(PYTEST) --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m 'not long'

# One at a time, since each of these fills two cores.
test-long: $(VENV)/installed-dev
	$(PYTEST) -m long

# Three environments, since MaxText and Tunix each need an older jax than the newest we allow.
compat: export PYTHONDONTWRITEBYTECODE =
compat: $(COMPAT)/installed $(COMPAT)-tunix/installed $(COMPAT)-jax/installed
	$(COMPAT)-jax/bin/pytest tests/fleet
	$(COMPAT)/bin/pytest tests/compat/test_maxtext.py tests/compat/test_accuracy.py tests/compat/test_guide.py
	$(COMPAT)-tunix/bin/pytest tests/compat/test_tunix.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

installs:
	PYTHON=$(PYTHON) .ci/installs

clean:
	rm -rf $(VENV) $(COMPAT) $(COMPAT)-tunix $(COMPAT)-jax build

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Byways needs Python 3.11 or later; run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/installed

# uv, since pip cannot leave out a dependency, and MaxText asks for libtpu.
$(COMPAT)/bin/uv:
	$(COMPAT_PYTHON) -m venv $(COMPAT)
	$(COMPAT)/bin/pip install --quiet --constraint $(PINS)/maxtext-constraints.txt uv

# Installs Byways and $(PINS)/$(1).txt in the target's folder.
define install-compat
	test -d $(@D) || $(COMPAT)/bin/uv venv --quiet --python $(COMPAT)/bin/python $(@D)
	$(COMPAT)/bin/uv pip install --quiet --python $(@D)/bin/python --editable '.[pathways]' \
		--requirements $(PINS)/$(1).txt --constraints $(PINS)/$(1)-constraints.txt \
		--overrides $(PINS)/overrides.txt hypothesis pytest pytest-timeout pytest-xdist
	touch $@
endef

$(COMPAT)/installed: pyproject.toml $(wildcard $(PINS)/maxtext*) | $(COMPAT)/bin/uv
	$(call install-compat,maxtext)

$(COMPAT)-%/installed: pyproject.toml $(PINS)/%.txt $(PINS)/%-constraints.txt | $(COMPAT)/bin/uv
	$(call install-compat,$*)
