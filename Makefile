PYTHON ?= python3
DEMO_HOME ?= .demo
UI_PORT ?= 8080

BIN := .venv/bin
INSTALLED := .venv/.installed
SPARK_ARCHIVE := .tools/spark.jsa
CLUSTER_TESTS := tests/slurm tests/kubernetes
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder --durations 40

.PHONY: help venv java demo ui test test-slow test-clusters test-oldest test-gpu test-tools servers lint bench bench-gpu

help:
	@echo "make demo       train a model on real flights, through Airflow, Spark and torchrun"
	@echo "make ui         start Airflow with the examples, for this host only"
	@echo "make test       run the tests, but for the slow ones"
	@echo "make test-slow  run the slow tests"
	@echo "make test-clusters  run the tests on Slurm and Kubernetes"
	@echo "make test-oldest  run the demo and more on the oldest Airflow and Spark that are supported"
	@echo "make test-gpu   run the tests that need a GPU, with PYTHON's own torch and pytest"
	@echo "make bench-gpu  time a step and a checkpoint on a GPU, with PYTHON's own torch"
	@echo "make lint       check style, types and the import layers"
	@echo "make bench      time the loader beside other loaders"
	@echo "make venv       install into .venv; the targets above that need it do this themselves"

venv: java $(INSTALLED)

java:
	@scripts/ensure-java.sh

$(INSTALLED): pyproject.toml constraints.txt
	@scripts/make-venv.sh "$(PYTHON)"
	@touch $@

demo: venv
	@$(BIN)/python -m scripts.demo "$(DEMO_HOME)"

ui: venv
	@exec $(BIN)/python -m scripts.ui "$(DEMO_HOME)" "$(UI_PORT)"

test: venv
	@scripts/install-test-tools.sh --basic
	$(PYTEST) -n 2 -m "not slow"

test-slow: venv test-tools
	$(PYTEST) -n $(if $(CLUSTER_TESTS),2,3) -m slow $(addprefix --ignore ,$(CLUSTER_TESTS))

test-clusters: venv test-tools
	$(PYTEST) -n 2 --dist loadfile $(CLUSTER_TESTS)

test-oldest: java
	@scripts/test-oldest.sh "$(PYTHON)"

test-gpu:
	$(PYTHON) -m pytest tests/gpu --confcutdir tests/gpu --durations 10

test-tools: servers $(SPARK_ARCHIVE)

servers: java
	@scripts/install-test-tools.sh

$(SPARK_ARCHIVE): $(INSTALLED) | java
	@echo "Archiving Spark's classes, so that the tests' JVMs start sooner"
	@$(BIN)/python -m tests.support.quick_start

bench: $(INSTALLED)
	@benchmarks/run.sh $(BENCH)

bench-gpu:
	@$(PYTHON) -m benchmarks.gpu $(BENCH)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
