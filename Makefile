PYTHON ?= python3
# The tests compile CUDA and run OpenCL on a machine with no GPU. With a CUDA 12 driver, name cuda12 here.
EXTRAS ?= dev,opencl,cuda13
BIN := .venv/bin

.PHONY: demo test setup

demo: .venv/installed
	$(BIN)/python tutorials/cpu_gemm.py
	$(BIN)/python tutorials/automatic.py

test: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

setup: .venv/installed-$(EXTRAS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-$(EXTRAS): setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@ .venv/installed
