#!/bin/sh
# Runs tests/oldest and the tests of training in an environment of their own, at the lower bounds.
# Usage: test-oldest.sh PYTHON
set -eu
venv=.tools/oldest

scripts/install-oldest.sh "$1"

# Importing Airflow writes to its home, which must not be the caller's.
export AIRFLOW_HOME="$PWD/$venv/airflow"

$venv/bin/pytest tests/training/strategies/test_training.py tests/training/test_checkpoints.py \
    tests/training/test_own_shards.py tests/node tests/rank/test_torch_internals.py &
training=$!
# The other tests' conftest.py sets things up for the newest Spark. These take only its quicker start of Python.
PYTHONPATH="$PWD/tests/support/startup" $venv/bin/pytest --confcutdir tests/oldest tests/oldest || failed=1
wait $training
exit ${failed:-0}
