import json

import pyarrow as pa

from tests.support.airflow_cli import new_home, run_dag
from tests.support.prepare import stored

DAG_FILE = """
import os
from airflow.sdk import DAG
from airflow_torch import PrepareOperator, features
from airflow_torch.prepare import chunks, pool

pool.SMALL_BYTES, pool.usable_cores, chunks.MIN_CHUNK_BYTES = 0, lambda: 2, 1
OFFSET = 100

def shifted(batch, times):
    from rules import double
    n = double(batch["n"].to_numpy()) * int(times) + OFFSET
    return {"n": n, "pid": [os.getpid()] * len(n)}

with DAG("prepare", params={"times": 3}, default_args={"dataset": os.environ["INPUT"], "code": "lib"}):
    arguments = dict(
        transform=shifted,
        transform_kwargs={"times": "{{ params.times }}"},
        features={"n": features.Column("n"), "id": features.Categorical("n"), "pid": features.Column("pid")},
    )
    PrepareOperator(task_id="local", **arguments)
    PrepareOperator(task_id="spark", spark_conn_id="cluster", reuse=False, compression="lz4", **arguments)
"""


def test_a_dag_files_transform_runs_in_the_pool_and_on_spark(tmp_path, tmp_path_factory, source):
    dags = tmp_path / "dags"
    (dags / "lib").mkdir(parents=True)
    (dags / "lib" / "rules.py").write_text("def double(n):\n    return 2 * n\n")
    (dags / "prepare.py").write_text(DAG_FILE)
    env = {
        "INPUT": source(train=[pa.table({"n": [2, 0]}), pa.table({"n": [1]})], valid=pa.table({"n": [9]})),
        "AIRFLOW_CONN_CLUSTER": json.dumps({"conn_type": "spark", "host": "local[2]"}),
    }
    run = run_dag(new_home(tmp_path_factory, dags, env=env), "prepare")

    assert run.succeeded, run.log
    for task in ("local", "spark"):
        rows = stored(run.results[task])
        assert (rows["n"], rows["id"]) == ([112, 100, 106], [[4], [2], [3]])
        assert stored(run.results[task], "valid")["id"] == [[1]]
    assert len(set(stored(run.results["local"])["pid"])) == 2
