# Each target makes its own virtual environment, so Python 3.15 and make are all that it takes.
PYTHON ?= python3.15
BIN := .venv/bin
# Tests start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint suite test-all test-live test-frameworks bench

demo: .venv/installed
	$(BIN)/python demo.py

# The linters use one core, so they run beside the tests.
test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint suite

# Every store in every layout, a kill at every step, and full sizes, on disk and over TLS.
test-all:
	ARTSYNC_EVERY_STEP=1 $(MAKE) --no-print-directory test

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

suite: .venv/installed-dev
	$(BIN)/pytest -q -n 4 --dist worksteal

test-live: .venv/installed-dev
	@case "$$ARTSYNC_LIVE_TO" in s3://*) ;; *) test -n "$$ARTSYNC_LIVE_CREDENTIALS" ;; esac || \
		{ echo "Set ARTSYNC_LIVE_CREDENTIALS to a token file, or ARTSYNC_LIVE_TO to s3://BUCKET/PREFIX."; exit 2; }
	$(BIN)/pytest -m live tests/unit/storage/test_contract.py

test-frameworks: .venv-frameworks/installed
	.venv-frameworks/bin/pytest -q tests/frameworks

bench: .venv/installed-bench
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@

# Apart from .venv, since PyTorch is large and the other tests must pass without it.
.venv-frameworks/installed: pyproject.toml
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/python -m pip install --quiet --no-compile --editable '.[frameworks]'
	touch $@
