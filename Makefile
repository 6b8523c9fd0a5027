PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MICROMAMBA ?= $(shell command -v micromamba)
RULES := docs/reference/rules.md
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo test test-slow lint test-oldest test-latest test-stacks test-without-fork test-cluster benchmarks docs

demo: $(VENV)/installed
	$(BIN)/python examples/whisper_demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-slow: $(VENV)/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "slow and not stacks" $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-latest:
	$(PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install -q --upgrade --upgrade-strategy eager torch==2.13.0 -e ".[dev]"
	.venv-latest/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-stacks: .venv-stacks/installed
	.venv-stacks/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m stacks $(ARGS)

test-cluster: $(VENV)/installed
	$(BIN)/python -m pytest tests/cluster/check_*.py $(ARGS)

# tests/support/without_fork says what is taken away. ARGS='-k WORD' tries any other test in the same way.
WITHOUT_FORK := test_without_fork or test_spawned or (test_conformance and (stock or sft) and not first and not replica) \
	or test_a_row_that_the_collator_refuses_is_skipped or (test_a_row_that_kills_the_process_is_found and segfault) \
	or test_an_evaluation_leaves_no_row or test_earlier_attempts_are_cleared or test_preflight_only_reads_every_row \
	or test_clean.py

test-without-fork: $(VENV)/installed
	TESTS_WITHOUT_FORK=1 $(BIN)/python -m pytest -m "not stacks" -k "$(WITHOUT_FORK)" $(ARGS)

benchmarks: $(VENV)/installed
	for name in scan shared_scan chat start callback_start step large_batches agreement contract bisection real_size in_place lines records; do $(BIN)/python -m benchmarks.$$name || exit 1; done

docs: $(VENV)/installed
	{ sed '/^## /,$$d' $(RULES); $(BIN)/hf-sentinel rules --format markdown; } > $(RULES).new
	mv $(RULES).new $(RULES)

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/python -m compileall -q hf_sentinel
	touch $@

include tests/frameworks/frameworks.mk

# conda-forge has a CPU build of the oldest torch. Without micromamba pip takes PyPI's, which on Linux brings 3 GB of CUDA.
.venv-oldest/installed: setup.cfg constraints-oldest.txt
	rm -rf .venv-oldest
ifeq ($(MICROMAMBA),)
	$(PYTHON) -m venv .venv-oldest
else
	$(MICROMAMBA) create -q -y -p $(CURDIR)/.venv-oldest -c conda-forge python=3.11 pip 'pytorch=2.6.0=cpu*'
endif
	.venv-oldest/bin/pip install -q -c constraints-oldest.txt -e ".[test]"
	touch $@

# A layer on the main environment, which stays free of these libraries because Trainer behaves otherwise with them.
.venv-stacks/installed: $(VENV)/installed requirements-stacks.txt
	$(PYTHON) -m venv --clear --without-pip .venv-stacks
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" > "$$(.venv-stacks/bin/python $(SITE_PACKAGES))/main.pth"
	DS_ACCELERATOR=cpu .venv-stacks/bin/python -m pip install -q --no-deps --no-build-isolation -r requirements-stacks.txt
	touch $@
