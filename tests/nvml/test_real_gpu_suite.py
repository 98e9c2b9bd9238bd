"""What can be known of tests/gpu without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.nvml import DRIVER_NOT_LOADED, pretend_gpus

WITHOUT_AIRFLOW_OR_SPARK = """
import sys, pytest
sys.modules.update(airflow=None, pyspark=None)
sys.exit(pytest.main(["tests/gpu", "--confcutdir=tests/gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]))
"""


def test_it_loads_without_airflow_or_spark_and_fails_without_a_driver(tmp_path):
    env = {**os.environ, **pretend_gpus(tmp_path, 0, status=DRIVER_NOT_LOADED)}
    command = [sys.executable, "-c", WITHOUT_AIRFLOW_OR_SPARK]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)

    assert done.returncode == 1, done.stdout  # an import that fails gives 2
    assert "No working NVIDIA driver" in done.stdout
    assert "skipped" not in done.stdout
