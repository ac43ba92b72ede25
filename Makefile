PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: install demo test test-all test-oldest lint

install: .venv/.installed

demo: install
	$(BIN)/ciffnet demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-all: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile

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
	$(INSTALL) '.[hub,benchmark,noisy-student,dev]'
	touch $@ .venv/.installed

.venv-oldest/.installed: setup.cfg constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint constraints-oldest.txt \
		--editable '.[hub,benchmark,noisy-student,dev]'
	touch $@
