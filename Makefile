# Each target installs the extras that it needs into $(VENV) the first time it runs.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python

.PHONY: demo test lint bench

demo: $(VENV)/has-experiments
	$(RUN) -m experiments.demo

test: $(VENV)/has-test
	$(RUN) -m pytest -n 2 $(TESTS)

lint: $(VENV)/has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/has-benchmarks
	$(RUN) -m experiments.benchmarks.losses

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
