PYTHON ?= python3
DEMO_HOME ?= .demo

BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --durations 15

.PHONY: help venv java demo test test-slow test-long lint bench

help:
	@echo "make demo       train a model on real flights, through Airflow, Spark and torchrun"
	@echo "make test       run the tests, but for the slow ones"
	@echo "make test-slow  run the slow tests"
	@echo "make test-long  run the slow tests that CI has no time for"
	@echo "make lint       check style, types and the import layers"
	@echo "make bench      time the loader beside other loaders"
	@echo "make venv       install into .venv; the targets above do this themselves"

venv: java $(INSTALLED)

java:
	@scripts/ensure-java.sh

$(INSTALLED): pyproject.toml constraints.txt
	@scripts/make-venv.sh "$(PYTHON)"
	@touch $@

demo: venv
	@$(BIN)/python -m scripts.demo "$(DEMO_HOME)"

test: venv
	@scripts/install-test-tools.sh --basic
	$(PYTEST) -m "not slow"

test-slow: venv
	@scripts/install-test-tools.sh
	$(PYTEST) -m "slow and not long"

test-long: venv
	@scripts/install-test-tools.sh
	$(PYTEST) -m long

bench: $(INSTALLED)
	@benchmarks/run.sh $(BENCH)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
