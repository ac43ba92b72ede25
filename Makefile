PYTHON ?= python3
OLDEST_PYTHON ?= python3.13
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: install demo test test-all test-oldest lint

install: .venv/.installed

demo: install
	$(BIN)/ciffnet demo

# Keras keeps one backend for a process's life, so these run a second time, under JAX and without TensorFlow.
ON_BOTH_ENGINES := tests/engines tests/runs/test_formats.py tests/runtime/test_heat_maps.py \
	tests/runtime/test_jax_pass.py tests/runtime/test_planning.py \
	tests/training/test_callbacks.py tests/training/test_survival.py
PYTEST := pytest --numprocesses 2 --dist loadfile

test: lint
	KERAS_BACKEND=tensorflow $(BIN)/$(PYTEST)
	KERAS_BACKEND=jax $(BIN)/$(PYTEST) $(ON_BOTH_ENGINES)

test-all: test

test-oldest: .venv-oldest/.installed
	KERAS_BACKEND=tensorflow .venv-oldest/bin/$(PYTEST)
	KERAS_BACKEND=jax .venv-oldest/bin/$(PYTEST) $(ON_BOTH_ENGINES)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) '.[hub,benchmark]'
	touch $@

.venv/.installed-dev: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) '.[hub,benchmark,noisy-student,jax,dev]'
	touch $@ .venv/.installed

.venv-oldest/.installed: setup.cfg constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints-oldest.txt \
		--editable '.[hub,benchmark,noisy-student,jax,dev]'
	touch $@
