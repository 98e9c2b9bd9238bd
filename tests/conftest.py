import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.constants_ast import Constants

from tests.support.quick_start import quick_environment

pytest_plugins = ["tests.support.store_fixtures"]

# The folders whose files one worker runs in a row. Those of tests/ui share an Airflow. The clusters' tests
# mostly wait, so two more workers fit beside them, but they start too many processes to run side by side.
_GROUPS = {"tests/ui": "ui", "tests/slurm": "clusters", "tests/kubernetes": "clusters"}
# These take minutes. Started late, one of them would keep a worker busy while the others have nothing to do.
_LONGEST = [
    "clusters",
    "tests/product/test_demo.py",
    "tests/examples/test_ner.py",
    "tests/training/integrations/test_frameworks.py",
    "ui",
    "tests/cluster/test_launchers.py",
    "tests/faults/test_under_scheduler.py",
    "tests/training/test_resume.py",
    "tests/training/test_run.py",
    "tests/training/strategies/test_training.py",
    "tests/faults/test_hangs.py",
    "tests/launch/test_unchanged_scripts.py",
]

# Set before anything imports Airflow, which reads its home once.
_AIRFLOW_HOME = tempfile.mkdtemp(prefix="tests-airflow-")
_LINKS = tempfile.mkdtemp(prefix="tests-links-")
os.environ.update(
    AIRFLOW_HOME=_AIRFLOW_HOME,
    AIRFLOW__CORE__LOAD_EXAMPLES="False",
    AWS_EC2_METADATA_DISABLED="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    **quick_environment(_LINKS),
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of our loaded modules, so its examples would follow the order of tests.
patch("hypothesis.internal.conjecture.providers._get_local_constants", Constants).start()


@pytest.hookimpl(trylast=True)  # once the tests that are not wanted have been dropped
def pytest_collection_modifyitems(items):
    """The longest files first, then those with few tests, which are mostly the ones that run end to end."""
    groups = {item: _group(item.nodeid.partition("::")[0]) for item in items}
    by_size = sorted((counts := Counter(groups.values())), key=counts.get)
    order = [*_LONGEST, *by_size]
    items.sort(key=lambda item: order.index(groups[item]))
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))


def _group(file):
    return _GROUPS.get(str(Path(file).parent), file)


@pytest.fixture(autouse=True)
def _no_group_left_open():
    """A run that fails leaves its process group, which the next test would take its rank from."""
    yield
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()


def pytest_unconfigure():
    shutil.rmtree(_LINKS, ignore_errors=True)
    shutil.rmtree(_AIRFLOW_HOME, ignore_errors=True)
