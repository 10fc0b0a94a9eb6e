# Each target installs what it needs into $(VENV). Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test pytest lint docs

demo: $(VENV)/.demo
	$(BIN)/neutral-train demo

# Side by side, because mypy alone would leave a core idle.
test: $(VENV)/.test
	$(MAKE) --jobs=2 pytest lint docs

pytest: $(VENV)/.test
	$(BIN)/python -m compileall -q neutral_train backends tests/support
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadgroup -m "not slow" $(PYTEST_ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "neutral_train needs Python 3.10 or later: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: EXTRAS = torch,mxnet,recipes
$(VENV)/.test: EXTRAS = all,test-torch,lint,docs
$(VENV)/.demo $(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$(EXTRAS)]"
	@# Quicker than pip's own compiling: on every core, and without the packages' tests.
	@$(BIN)/python -W ignore -m compileall -qq -j0 -x '/tests/' $(VENV)/lib || true
	touch $@
