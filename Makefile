PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
DEVICE ?= cpu
BIN := .venv/bin
SIMULATED := $(addprefix tests/,measure/test_devices.py measure/test_statistics.py checks/test_faults.py checks/test_healthy.py)
# What `make test-gpu` runs, apart from the faulty and healthy models.
ON_A_GPU := $(addprefix tests/,gpu measure/test_gpu.py nonfinite loops trainer/test_precision.py distributed/test_sharded_loop.py)
GPU_TESTS := --gpu
GPU_FITS := --device cuda --models gpt2
QUICK := $(addprefix tests/,checks ledger observe measure loops options trace test_own_checks.py project/test_architecture.py project/test_check_pages.py)
READY := .venv/.ready

.PHONY: demo quick test lint test-gpu test-deepspeed test-oldest test-newest survey bench bench-diagnose breakdown docs

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

quick: lint
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not processes" --ignore tests/measure/test_devices.py $(QUICK)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not deepspeed" --ignore tests/measure/test_devices.py
	$(BIN)/pytest -n 2 --dist worksteal --simulate mps --snapshot-warn-unused $(SIMULATED)
	$(BIN)/pytest -n 2 --dist worksteal --simulate cuda -m "not processes" $(ON_A_GPU)

# It installs nothing, as a machine with a GPU has its own torch and may have no network.
# The fits are timed even if a test fails, but not if the tests could not start.
test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -m pytest $(GPU_TESTS) -n 4 -p no:syrupy -m "not processes" $(ON_A_GPU) tests/checks/test_faults.py tests/checks/test_healthy.py; \
	status=$$?; [ $$status -le 1 ] && $(PYTHON) benchmarks/whole_fit.py $(GPU_FITS) --setups CSV --watchers GradWatch strict --rounds 2 && exit $$status

test-deepspeed: $(READY)
	$(BIN)/pip install --quiet ninja deepspeed==0.20.3
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -m deepspeed

# The snapshots are compared only on the torch of `make test`, so on the next two they go unused.
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet -r requirements-oldest.txt -e .
	.venv-oldest/bin/pytest -n 2 --snapshot-warn-unused -m "not deepspeed"

# Part of the suite goes in TESTS, as in `make test-newest TESTS=tests/trace`.
test-newest: .venv-newest/.ready
	.venv-newest/bin/pytest -n 2 --dist worksteal --snapshot-warn-unused -m "not deepspeed" $(TESTS)

.venv-newest/.ready: requirements-newest.txt requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet -r requirements-newest.txt -e .
	touch $@

# Options go in ARGS, as in `make survey ARGS="--notes peft/"`.
survey: .venv-survey/.ready
	PYTHONPATH=tools .venv-survey/bin/python -m survey $(ARGS)

.venv-survey/.ready: requirements-survey.txt pyproject.toml
	$(PYTHON) -m venv .venv-survey
	.venv-survey/bin/pip install --quiet torch==2.13.0
	.venv-survey/bin/pip install --quiet -r requirements-survey.txt -e .
	touch $@

# torcheck pins an old torch, so it comes without its dependencies.
bench: $(READY)
	$(BIN)/pip install --quiet --no-deps torcheck==1.0.1
	$(BIN)/python benchmarks/whole_fit.py --device $(DEVICE)
	$(BIN)/python benchmarks/overhead.py --device $(DEVICE)

bench-diagnose: $(READY)
	$(BIN)/pip install --quiet peft==0.22.0
	$(BIN)/python benchmarks/pretrained.py

breakdown: $(READY)
	$(BIN)/python benchmarks/breakdown.py

docs: $(READY)
	$(BIN)/python tools/check_pages.py
