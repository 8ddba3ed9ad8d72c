PYTHON ?= python3
VENV ?= .venv
# The releases that CI has passed with, so that a new one elsewhere cannot fail a commit here.
PINS ?= transformers==5.27.*
TOOL_PINS = accelerate==1.16.* datasets==5.2.* liger-kernel==0.8.* mypy==2.5.* peft==0.22.* ruff==0.17.*
BIN = $(VENV)/bin
READY = $(VENV)/.installed
# One thread a process: the workers already fill the cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=loadgroup
OLDEST = VENV=.venv-oldest PINS="torch==2.11.0 triton==3.6.0 transformers==5.17.* trl==1.17.*"
# torch pins its Triton, so the newest release goes in front of that one.
NEWEST_TRITON = build/newest-triton
# Without bytecode, each process that a test starts would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo real-batch lint test test-slow test-exhaustive test-versions test-oldest \
	test-newest-triton rehearse rehearse-oldest wheels install install-checked install-oldest install-newest-triton

demo: $(READY)
	$(BIN)/python examples/train_svm.py
	$(BIN)/tkernels bench --quick

real-batch: $(READY)
	$(BIN)/python -m scripts.check_real_batch
	$(BIN)/python -m scripts.check_real_detr

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m "(slow or compiled) and not exhaustive"

test-exhaustive: $(READY)
	$(PYTEST) -m exhaustive

test-versions: $(READY)
	$(PYTEST) -m "versions and not exhaustive"

test-oldest:
	$(MAKE) test-versions $(OLDEST)

test-newest-triton: $(READY) install-newest-triton
	PYTHONPATH=$(NEWEST_TRITON) $(PYTEST) -m "versions and not (slow or exhaustive or compiled)" \
		--ignore=tests/integrations --ignore=tests/contract/test_graphs.py

# The notebook runs the stage `headline`.
rehearse: $(READY)
	GPU_VISIT_REHEARSAL=1 $(BIN)/python -m pytest -q tests/gpu_visit/test_notebook.py
	for stage in tests sweep bench; do \
		$(BIN)/python -m scripts.gpu_visit run $$stage --op hinge_loss --rehearse --out build/rehearsal || exit; \
	done

rehearse-oldest:
	$(MAKE) rehearse $(OLDEST)

# For a GPU machine that has no network. Give WHEELS_FOR its Python's version.
WHEELS_FOR ?= 3.12
wheels: $(READY)
	$(BIN)/python -m pip download --quiet --no-deps --python-version $(WHEELS_FOR) --dest wheels \
		--requirement scripts/gpu_visit/peers.txt

install: $(READY)

install-checked:
	PYTHON=$(PYTHON) scripts/check_install.sh $(VENV)
	$(MAKE) install

install-oldest:
	$(MAKE) install $(OLDEST)

install-newest-triton: $(NEWEST_TRITON)

$(NEWEST_TRITON): | $(READY)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ triton

# Few of the modules are ever imported, and Python compiles those then.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --editable ".[dev]" $(patsubst %,"%",$(PINS) $(TOOL_PINS))
	touch $@
