# Each target creates .venv on first use, from the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-slow lint lock

serve: .venv/.runtime
	$(BIN)/gptserve serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

# Real models from the Hugging Face hub, and installing the built package.
test-slow: .venv/.dev
	$(BIN)/pytest -m network $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what pyproject.toml asks for. ARGS=--upgrade moves the existing pins too.
lock: .venv/.dev
	echo 'torch==2.13.0' | $(BIN)/uv pip compile pyproject.toml --extra dev --constraints - --universal \
		--python-version 3.11 --no-annotate --no-header --quiet --output-file constraints.txt $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "gptserve needs Python 3.11 or newer, and $(PYTHON) is: $$($(PYTHON) --version 2>&1)"; \
		echo "Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.runtime
