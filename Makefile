PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart test pytest lint check docs

quickstart: $(VENV)/.installed
	MPLBACKEND=agg $(BIN)/python tutorials/quickstart.py

test: lint pytest

pytest: $(VENV)/.installed
	MPLBACKEND=agg OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The tutorials run in a notebook kernel, which is found on the path.
docs: $(VENV)/.installed
	OMP_NUM_THREADS=1 PATH="$(abspath $(BIN)):$$PATH" sphinx-build -W --keep-going -c docs . outputs/site
	@echo "Open outputs/site/docs/index.html"

# Python 3.12 and later get ArviZ 1.x, and 3.11 gets 0.23.
check: docs quickstart
	for script in benchmarks/*_speed.py; do $(BIN)/python $$script --quick || exit 1; done
	$(MAKE) pytest PYTHON=$(NEWER_PYTHON) VENV=.venv-newer

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c constraints.txt -e ".[test,lint,benchmark,docs]"
	touch $@
