# Every target sets up .venv first. PYTHON=/path/to/python chooses the interpreter.
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench setup

demo: $(READY)
	recipes/gpt/demo.sh $(BIN)/python

test: $(READY)
	$(BIN)/python -m pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m tools.bench

setup: $(READY)

$(READY): pyproject.toml tools/setup.sh
	tools/setup.sh
	touch $@
