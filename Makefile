PYTHON ?= python3
BIN := .venv/bin

WRITERS ?= .writers
TOOLS := $(basename $(notdir $(wildcard tests/writers/*.txt)))

.PHONY: demo test test-writers lint

demo: .venv/installed
	$(BIN)/ckq demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-writers: .venv/installed $(TOOLS:%=$(WRITERS)/%/installed)
	CKQ_WRITERS=$(WRITERS) $(BIN)/pytest tests/writers/compare.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# uv fetches vLLM's several GB in parallel. Only when told to does it trust the system's certificates,
# and compile bytecode, which each of vLLM's processes would otherwise do where none may be written.
.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[vllm,dev]'
	touch $@

# The tools that write checkpoints pin conflicting versions, so each has an environment of its own.
$(WRITERS)/%/installed: tests/writers/%.txt | .venv/installed
	$(BIN)/uv venv --allow-existing --python $(BIN)/python $(@D)
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --python $(@D)/bin/python --requirements $<
	touch $@
