PYTHON ?= python$(shell cat .python-version)
PORT ?= 8000
BIN := .venv/bin
LINKS := $(addprefix serupa/,app indexer migrations models)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

# Recipes read these from the environment, so that no path is ever parsed as a command.
override IMAGES := $(value IMAGES)
override DATA := $(value DATA)
export IMAGES DATA

.PHONY: run install links lint test test-all bench lock

run: install
	@BIN=$(BIN) PORT=$(PORT) sh scripts/run.sh

install: .venv/.installed links

# Type checkers and editors know nothing of pyproject.toml's package-dir, but they follow links.
links: | $(LINKS)
$(LINKS):
	ln -s ../$(@F) $@

lint: .venv/.installed-dev links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test: lint
	$(PYTEST) -m fast

test-all: test
	$(PYTEST) -m "not fast"

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks.versus_peers "$$DATA"

# Without pip's constraints, so that it also repairs a lock that no longer installs.
lock: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --quiet --universal --all-extras --upgrade --system-certs \
	  --no-annotate --custom-compile-command "make lock" --output-file constraints.txt

$(BIN)/python:
	@$(PYTHON) -V | grep -qF "Python $$(cat .python-version)." || \
	  { echo "Serupa needs Python $$(cat .python-version); install it, or name it with PYTHON=." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed-dev: EXTRAS := [dev,postgres,ray,s3]
.venv/.installed-bench: EXTRAS := [bench,s3]
# The build constraint is a variable because a pip older than 25.3 rejects the option.
.venv/.installed .venv/.installed-dev .venv/.installed-bench: pyproject.toml constraints.txt | $(BIN)/python
	@sh scripts/cpu-torch.sh $(BIN)/python
	PIP_BUILD_CONSTRAINT=constraints.txt \
	  $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	touch $@
