# Each target installs what it needs into .venv and .tools. See docs/how-to/development.md.

PYTHON ?= $(shell for each in python3 python3.15 python3.14; do \
	$$each -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null \
	&& echo $$each && break; done)
# The tests mostly wait for servers, so more processes than cores is faster.
JOBS ?= 4
SEED ?= 1

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo checkout test lint docs chaos bench pins
.NOTPARALLEL:

demo: .venv/has-examples
	@$(BIN)/python -m scripts.install_tools temporal
	@$(BIN)/python -m workers.demo

checkout: .venv/has-checkout
	@$(BIN)/python -m scripts.install_tools temporal
	@$(BIN)/python -m workers.checkout_demo $(ARGS)

test: .venv/has-dev
	@$(BIN)/python -m scripts.install_tools temporal postgresql chromium promtool compose
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# --strict ignores the docstring warnings of griffe and mkdocstrings, so grep checks for them.
docs: .venv/has-docs
	@output=$$($(BIN)/zensical build --clean --strict 2>&1); status=$$?; echo "$$output"; \
		[ $$status = 0 ] && ! echo "$$output" | grep -Eq '^(griffe|mkdocs)'

chaos: .venv/has-dev
	@$(BIN)/python -m scripts.install_tools temporal postgresql
	$(BIN)/python -m benchmarks.chaos --seed $(SEED) $(ARGS)

bench: .venv/has-dev .venv/has-bench
	@$(BIN)/python -m scripts.install_tools temporal postgresql
	$(BIN)/python -m benchmarks $(ARGS)

pins:
	uv pip compile pyproject.toml --all-extras --group dev --group docs --group bench \
		--universal --upgrade --python-version 3.14 --no-annotate \
		--custom-compile-command 'make pins' --quiet --output-file scripts/constraints.txt

.venv/has-dev: EXTRAS = [barrier,otlp]
.venv/has-%: pyproject.toml scripts/constraints.txt | $(BIN)/pip
	@echo "Installing the $* dependencies into .venv"
	@$(BIN)/pip install -qq --constraint scripts/constraints.txt --editable '.$(EXTRAS)' --group $*
	@touch $@

$(BIN)/pip:
	$(or $(PYTHON),$(error This needs Python 3.14 or later. Install it, or name it: make PYTHON=/path/to/python)) -m venv .venv
