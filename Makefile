PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin

PARALLEL := -n auto --maxprocesses 4 --dist loadfile

DATA ?= data
FASHION ?= /usr/share/datasets/fashion-mnist
SPEED := fnp_speed flow_speed flow_defaults flow_training regressor_training vae_training growth reading processes

.PHONY: quickstart test pytest lint check docs installs lowest speed benchmarks

quickstart: $(VENV)/.installed
	MPLBACKEND=agg $(BIN)/python tutorials/quickstart.py

test: lint pytest

pytest: $(VENV)/.installed
	MPLBACKEND=agg OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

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
check: docs quickstart installs lowest
	$(MAKE) pytest PYTHON=$(NEWER_PYTHON) VENV=.venv-newer

# The wheel is built from the sdist, so this tries both.
installs: $(VENV)/.installed
	rm -rf dist && $(BIN)/python -m build
	$(BIN)/python tests/installs.py dist/*.whl

# The tests that meet private names of torch and Pyro, or the file formats, or pandas' own parsing.
LOWEST_TESTS := layout module fnp fpvae matching replay pure_losses interruptions saving saved_params tables schemas

lowest: .venv-lowest/.installed
	MPLBACKEND=agg OMP_NUM_THREADS=1 .venv-lowest/bin/pytest $(PARALLEL) $(LOWEST_TESTS:%=tests/test_%.py)

# Later releases of pyarrow need NumPy 2, and do not declare it.
.venv-lowest/.installed: pyproject.toml | $(VENV)/.installed
	$(PYTHON) -m venv .venv-lowest
	$(BIN)/uv pip compile -q --resolution lowest-direct pyproject.toml > .venv-lowest/lowest.txt
	$(BIN)/uv pip install -q --no-cache -p .venv-lowest -c .venv-lowest/lowest.txt -e ".[test]" "pyarrow<21"
	touch $@

speed: $(VENV)/.installed
	for name in $(SPEED); do $(BIN)/python benchmarks/$$name.py $(DATA) $(QUICK) || exit 1; done

benchmarks: export OMP_NUM_THREADS = 1
benchmarks: $(VENV)/.installed
	env -u OMP_NUM_THREADS $(MAKE) speed
	rm -f benchmarks/results/uci_fnp.json
	for name in uci fnp_cases small_data supports; do $(BIN)/python benchmarks/$$name.py $(DATA) || exit 1; done
	for name in image_classes autoencoders; do $(BIN)/python benchmarks/$$name.py $(DATA) $(FASHION) || exit 1; done
	$(BIN)/python benchmarks/group_effects.py
	$(BIN)/python benchmarks/mixtures.py 2 8 32
	$(BIN)/python benchmarks/distillation.py 2 1 4 && $(BIN)/python benchmarks/distillation.py 8 4
	for set in earthquake flood; do $(BIN)/python benchmarks/earth.py $(DATA) $$set 1 || exit 1; done
	for task in two_moons slcp; do for count in 10000 100000; do \
		$(BIN)/python benchmarks/posteriors.py $(DATA) $$task $$count || exit 1; done; done

# torchcfm's requirements would replace torch, and its matcher needs none but POT.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c constraints.txt -e ".[test,lint,benchmark,docs]"
	$(BIN)/python -m pip install --no-deps torchcfm==1.0.7
	touch $@
