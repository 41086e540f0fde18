PYTHON ?= python3
CONFIG ?= enas/digits
BIN := .venv/bin

.PHONY: run test lint docs learn2learn gpu-check

run: .venv/.installed
	$(BIN)/lightning-autonet run --config $(CONFIG)

test: .venv/.installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-docs
	$(BIN)/sphinx-build --conf-dir docs --fresh-env --fail-on-warning --quiet . build/docs
	@echo "Open build/docs/index.html"

gpu-check: .venv/peers/installed
	$(BIN)/python -m benchmarks.gpu_check --peers .venv/peers --out gpu-check.json

.venv/peers/installed: .venv/.installed-test
	$(BIN)/python -m benchmarks.speed.peers .venv/peers

# Its own requirements would pull NumPy back, and its bundled C files are too old for Python 3.11.
learn2learn: .venv/.installed
	$(BIN)/pip install --no-deps -C--build-option=build_ext learn2learn==0.2.0
	$(BIN)/pip install --no-deps gym gym-notices

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[test]'
	touch $@ .venv/.installed

.venv/.installed-docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[docs]'
	touch $@ .venv/.installed
