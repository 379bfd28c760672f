PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN = $(VENV)/bin
CHECK_VERSION = -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")'
INSTALL = $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint constraints check-python

demo: $(VENV)/installed
	$(BIN)/python -m tfcl.main --flagfile=flags/ar_digits.cfg --output_dir=runs/demo --overwrite

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Pins the latest releases that setup.py allows. Run `make lint test` before committing them.
constraints: check-python
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(PYTHON) -m venv "$$scratch"; \
	"$$scratch/bin/pip" install --quiet --no-compile setuptools --editable '.[dev]'; \
	"$$scratch/bin/pip" list --format=freeze --exclude pip --exclude tfcl > "$$scratch/pins"; \
	{ echo '# Written by `make constraints`.'; cat "$$scratch/pins"; } > constraints.txt

check-python:
	@$(PYTHON) $(CHECK_VERSION) 2>/dev/null || { \
	  echo "tfcl needs Python $(PYTHON_VERSION), the latest that TensorFlow is built for, but" \
	    "PYTHON=$(PYTHON) is missing or is another version."; \
	  echo "Install it with 'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)'," \
	    "or from https://www.python.org/downloads/."; \
	  echo "If it is not on PATH, run 'make PYTHON=/path/to/python$(PYTHON_VERSION)'."; \
	  exit 1; } >&2

# An environment of another Python version is replaced. Build isolation is off because an
# isolated build would ignore the pinned setuptools.
$(VENV)/installed: setup.py constraints.txt .python-version
	@$(BIN)/python $(CHECK_VERSION) 2>/dev/null && test -x $(BIN)/pip || { \
	  $(MAKE) --no-print-directory check-python && \
	  $(PYTHON) -m venv $$(test -f $(VENV)/pyvenv.cfg && echo --clear) $(VENV); }
	$(INSTALL) setuptools
	$(INSTALL) --no-build-isolation --editable '.[dev]'
	touch $@
