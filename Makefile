PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run quick test records test-real test-windows test-vulkan families check bench pins

run: .venv/run.stamp
	$(BIN)/corral run "$(MODEL)" "$(PROMPT)" </dev/null

quick: .venv/dev.stamp
	$(BIN)/pytest --numprocesses auto --dist loadfile @tests/quick.txt

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses auto --dist loadfile

# Downloads 6 GB, and converts it once.
test-real: .venv/dev.stamp
	$(BIN)/pytest --timeout 1800 -rP tests/real

# Needs Wine: see tests/windows/wine.
test-windows: .venv/dev.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" tests/windows/wine -m pytest --confcutdir tests/windows tests/windows

# Needs glslc, libvulkan-dev and micromamba.
test-vulkan: .venv/dev.stamp
	$(BIN)/pytest --timeout 3600 tests/vulkan

families: .venv/dev.stamp
	TEST_FAMILIES=all $(BIN)/pytest --numprocesses auto tests/families/test_matrix.py

check: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.hybrids
	$(BIN)/python -m benchmarks.scoring

records: .venv/dev.stamp
	$(BIN)/python -m tests.test_surface
	$(BIN)/python -m tests.test_manual

# Run it after changing a dependency.
pins: | $(BIN)/python
	@$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header \
		--no-annotate --output-file constraints.txt pyproject.toml

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Corral into .venv" >&2
	@$(INSTALL) .
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Corral and its development tools into .venv" >&2
	@$(INSTALL) ".[dev]"
	@# TGI's client works with a current huggingface-hub, but declares an old one.
	@$(BIN)/python -m pip install --quiet --no-deps text-generation==0.7.0
	@touch $@ .venv/run.stamp
