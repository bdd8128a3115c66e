PYTHON ?= python3
# The release that the tests and figures use. `make install TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := .venv/bin

CLIENT := clients/js
NPM := npm --prefix $(CLIENT)
HAS_NODE := $(shell command -v npm)

.PHONY: install demo client example test lint lint-client bench docs

install: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard src/hushfed/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[deploy,dev,onnx,ray,tensorboard]"
	touch $@

demo: install
	$(BIN)/hushfed demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

$(CLIENT)/node_modules/.package-lock.json: $(CLIENT)/package-lock.json
	$(NPM) ci --no-audit --no-fund --ignore-scripts

client: $(CLIENT)/node_modules/.package-lock.json
	$(NPM) run build

example: install client
	$(BIN)/python $(CLIENT)/example/run.py

test: install $(if $(HAS_NODE),client)
	$(if $(HAS_NODE),$(NPM) test,@echo "Node is not installed, so the JavaScript client is not tested.")
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-client: $(CLIENT)/node_modules/.package-lock.json
	$(NPM) run lint

bench: install
	$(BIN)/python -m benchmarks

docs: install
	$(BIN)/python tools/write_reference.py
