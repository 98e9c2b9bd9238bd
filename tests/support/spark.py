"""Real Spark for tests. Operators borrow a running session, so a module pays for one JVM.

from tests.support.spark import spark  # noqa: F401
"""

import uuid

import pytest

from airflow_torch import RepartitionOperator, SparkTorchHook


@pytest.fixture(scope="module")
def spark():
    # A task may fail once, as on a cluster.
    with SparkTorchHook(spark_conf={"spark.master": "local[2,2]"}).session() as session:
        yield session


def repartition(workspace, **arguments):
    """Run the operator without Airflow around it, and return its result."""
    return RepartitionOperator(task_id=f"t{uuid.uuid4().hex}", workspace=workspace, **arguments).execute({})
