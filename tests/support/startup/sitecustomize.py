"""Runs first in every Python that the tests start, and makes its start and its end cheaper."""

import atexit
import gc
import os
import sys


def _collect_more_often(*_):
    gc.callbacks.remove(_collect_more_often)
    if gc.get_threshold()[0] == _FIRST_THRESHOLD:  # or a test has set its own
        gc.set_threshold(100_000)


# Importing torch or Airflow makes a great many objects and hardly any garbage, so the first search waits.
_FIRST_THRESHOLD = 4_000_000
gc.set_threshold(_FIRST_THRESHOLD)
gc.callbacks.append(_collect_more_often)

# Spares the searches for garbage at exit. A rank keeps them, since how it ends is under test.
if "RANK" not in os.environ:
    atexit.register(gc.freeze)

# Spark gives its workers pyspark as a zip with no bytecode, so each would compile it anew.
if _compiled := os.environ.get("TESTS_COMPILED_PYSPARK"):
    sys.path[:] = [_compiled if entry.endswith("/python/lib/pyspark.zip") else entry for entry in sys.path]
