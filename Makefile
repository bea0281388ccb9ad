PYTHON ?= python3
BIN := .venv/bin

.PHONY: run demo test lint bench lock

run: .venv/.ready
	$(BIN)/airlock start $(ARGS)

demo: .venv/.ready
	$(BIN)/airlock demo

test: .venv/.ready
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.ready
	$(BIN)/python -m bench $(ARGS)

# Needs uv. Pins every dependency for every supported Python and platform.
lock:
	uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet -o requirements.lock

.venv/.ready: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps -e .
	touch $@
