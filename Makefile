PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
HOSTED_PYTHON ?= python3.13
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: install demo docs test test-quick test-oldest test-hosted lint

install: .venv/.installed

demo: install
	$(BIN)/ciffnet demo

# Keras keeps one backend for a process's life, so these run a second time, under JAX and without TensorFlow.
ON_BOTH_ENGINES := $(addprefix tests/backend/test_,choice.py compiling.py crossing.py engine.py jax_pass.py memory.py) \
	$(addprefix tests/training/test_,callbacks.py hardware.py optimizer.py own_parts.py selection.py step.py survival.py) \
	tests/experiments/test_accelerator.py tests/inference/test_heat_maps.py tests/models/test_timm_models.py \
	tests/runs/test_formats.py
QUICK := tests/tfrecords_tools/support tests/data tests/evaluation tests/layers/test_formulas.py \
	tests/runs/test_weights.py
PYTEST := pytest --numprocesses 2 --dist worksteal

define both_engines
	KERAS_BACKEND=tensorflow $(1)/$(PYTEST)
	KERAS_BACKEND=jax $(1)/$(PYTEST) $(ON_BOTH_ENGINES)
endef

test: lint docs
	$(call both_engines,$(BIN))

test-quick: lint
	$(BIN)/$(PYTEST) $(QUICK)

test-oldest: .venv-oldest/.installed
	$(call both_engines,.venv-oldest/bin)

test-hosted: .venv-hosted/.installed
	$(call both_engines,.venv-hosted/bin)

docs: .venv/.installed-dev
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/mkdocs build

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) '.[hub,benchmark,onnx]'
	touch $@

.venv/.installed-dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) '.[hub,benchmark,jax,onnx,dev,docs]'
	touch $@ .venv/.installed

.venv-oldest/.installed: ITS_PYTHON = $(OLDEST_PYTHON)
.venv-hosted/.installed: ITS_PYTHON = $(HOSTED_PYTHON)
.venv-%/.installed: setup.cfg constraints-%.txt
	$(ITS_PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --constraint constraints-$*.txt \
		--editable '.[hub,benchmark,jax,onnx,dev]'
	touch $@
