PYTHON ?= python3
# The release that the tests and figures use. `make install TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: install demo test lint bench docs

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard src/hushfed/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[deploy,dev,onnx,ray,tensorboard]"
	touch $@

demo: install
	$(BIN)/hushfed demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks

docs: install
	$(BIN)/python tools/write_reference.py
