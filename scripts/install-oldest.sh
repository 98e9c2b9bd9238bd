#!/bin/sh
# Installs this checkout into .tools/oldest, at the lower bounds, unless it is there at these versions.
# Usage: install-oldest.sh PYTHON
set -eu
venv=.tools/oldest pins=tests/oldest/constraints.txt

! cat pyproject.toml $pins | cmp -s - $venv/.installed || exit 0
scripts/make-venv.sh "$1" $venv $pins examples
$venv/bin/pip install --quiet --constraint $pins hypothesis pytest pytest-timeout
cat pyproject.toml $pins >$venv/.installed
