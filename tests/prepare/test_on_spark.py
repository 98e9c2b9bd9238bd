import json
import threading
import time

import pyarrow as pa
import pytest

from airflow_torch import PrepareOperator
from airflow_torch.errors import AirflowTorchError, UserCodeError
from tests.support.prepare import files_under, run_prepare

pytestmark = pytest.mark.slow

ROWS = pa.table({"n": [1, 2]})


@pytest.fixture(autouse=True)
def connection(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps({"conn_type": "spark", "host": "local[2]"}))


def test_an_exception_on_an_executor_carries_the_users_traceback(workspace, source):
    with pytest.raises(UserCodeError, match=r"(?s)ZeroDivisionError.*test_on_spark.py"):
        run_prepare(workspace, source(train=ROWS), transform=lambda batch: 1 / 0, spark_conn_id="cluster")
    assert not files_under(workspace)


def test_on_kill_cancels_the_job_and_publishes_nothing(workspace, source, tmp_path):
    started = tmp_path / "started"

    def stuck(batch):
        started.touch()
        time.sleep(600)

    operator = PrepareOperator(
        task_id="p", workspace=workspace, dataset=source(train=ROWS), transform=stuck, spark_conn_id="cluster"
    )

    def kill_once_started():
        while not started.exists():
            time.sleep(0.1)
        operator.on_kill()

    threading.Thread(target=kill_once_started, daemon=True).start()
    with pytest.raises(AirflowTorchError, match=r"cancelled|stopped"):
        operator.execute({})
    assert not files_under(workspace)
