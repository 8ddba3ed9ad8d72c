PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the environment, such as exact versions.
PINS ?=
# Options that narrow the exhaustive run.
SELECT ?=
BIN = $(VENV)/bin
READY = $(VENV)/.installed
# One thread a process: the workers already fill the cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=loadgroup

# Slow exhaustive tests that say little about a version.
NEWEST_ONLY = every_configuration or grow_linearly or draws_again or drawn or golden or example or reference \
	or opcheck or checks_stay or sm_80 or sm_100 or gfx942

.PHONY: demo test test-exhaustive test-oldest test-install rehearse lint

demo: $(READY)
	$(BIN)/python examples/train_svm.py
	$(BIN)/tkernels bench --quick

test: $(READY)
	$(PYTEST)

test-exhaustive: $(READY)
	$(PYTEST) -m exhaustive $(SELECT)

test-oldest:
	$(MAKE) test test-exhaustive rehearse VENV=.venv-oldest PINS="torch==2.11.0 triton==3.6.0 transformers==5.17.*" \
		SELECT="-k 'not ($(NEWEST_ONLY))'"

test-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

rehearse: $(READY)
	for stage in tests sweep bench; do $(BIN)/python -m gpu_visit run $$stage --rehearse --out build/rehearsal || exit; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]" $(PINS:%="%")
	touch $@
