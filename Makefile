# Each target sets up .venv with what it needs. `make lint VENV=DIR` uses an existing environment as it is.
PYTHON ?= python3
VENV = .venv
BIN = $(abspath $(VENV))/bin
needs = $(if $(filter .venv,$(VENV)),.venv/.has-$(1))

.PHONY: demo test lint benchmark

demo: $(call needs,core)
	"$(BIN)/mflc" run examples/theophylline.mfl --out build/demo

test: $(call needs,test)
	OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

benchmark: $(call needs,test)
	"$(BIN)/python" -m benchmarks $(BENCHMARK_ARGS)

# mypy and import-linter cannot follow the package-dir mapping, so they get the installed layout as links.
lint: $(call needs,dev)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && mkdir "$$tree/mflc" && \
	ln -s "$(CURDIR)"/interface/* "$(CURDIR)/grammar" "$(CURDIR)/compiler" "$(CURDIR)/runtime" "$$tree/mflc" && \
	cp pyproject.toml "$$tree" && cd "$$tree" && \
	"$(BIN)/lint-imports" --no-cache && \
	"$(BIN)/mypy" --strict --cache-dir "$(CURDIR)/.mypy_cache" -p mflc

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mflc needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | .venv/pyvenv.cfg
	.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
