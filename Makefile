# Each target installs the extras that it needs into $(VENV) the first time it runs.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python
BENCHMARKS ?= functions losses linear_losses training curvature curvature_peers gradients optimizers equation stability fits

.PHONY: demo test lint docs experiments influence_peer distilgpt2 distilgpt2_influence resnet18 bench accelerator

demo: $(VENV)/has-experiments
	$(RUN) -m experiments.demo

# Two workers fill two cores, so BLAS's threads would only spin. The padding spares the compiler page faults.
test: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 MALLOC_TOP_PAD_=134217728 $(RUN) -m pytest -n 2 --dist worksteal $(TESTS)

lint: $(VENV)/has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

docs: $(VENV)/has-docs
	$(RUN) -m mkdocs build --strict

experiments: $(VENV)/has-experiments
	$(RUN) -m experiments

influence_peer: $(VENV)/has-benchmarks
	$(RUN) -m experiments.$@

distilgpt2 distilgpt2_influence resnet18: $(VENV)/has-pretrained
	$(RUN) -m experiments.$@

bench: $(VENV)/has-benchmarks
	for name in $(BENCHMARKS); do echo "== $$name"; $(RUN) -m experiments.benchmarks.$$name || exit; done

# For a card, name its build of JAX, as in: make accelerator JAX="jax[cuda13]"
accelerator: $(VENV)/has-test
	$(if $(JAX),$(RUN) -m pip install --quiet "$(JAX)")
	$(RUN) -m experiments.benchmarks.accelerator

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
