"""One DAG on two hosts, from each kind of store. Only connections, the source and the workspace differ."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load

from airflow_torch.storage.location import Location
from tests.support import stores
from tests.support.airflow_cli import new_home, run_dag
from tests.support.cluster import cluster as start_cluster
from tests.support.datasets import write_dataset
from tests.support.servers import eventually
from tests.support.training import Task

pytestmark = pytest.mark.slow

ROWS = 600
DAG_FILE = """
import json, os
from airflow.sdk import DAG
from pyspark.sql import functions as F
from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator, features

settings = json.loads(os.environ["SETTINGS"])
OFFSET = 0.5

def shifted(value):
    return value + OFFSET

def refine(rows):
    return rows.withColumn("b", F.udf(shifted, "double", useArrow=False)("b"))

def transform(batch):
    from fares.rules import target
    return {"a": batch["a"], "b": batch["b"], "y": target(batch)}

with DAG("fares", default_args={"code": "fares", **settings["everywhere"]}):
    rows = RepartitionOperator(task_id="repartition", refine=refine, num_shards=3, **settings["source"])
    shards = PrepareOperator(
        task_id="prepare",
        dataset=rows.output,
        transform=transform,
        features={"x": features.Numeric(["a", "b"]), "y": features.Column("y")},
    )
    common = {"script": "fares/train.py", "dataset": shards.output, "slot_timeout": 120}
    TorchrunOperator(task_id="cluster", launcher="spark", nnodes=2, nproc_per_node=2, **common)
    TorchrunOperator(task_id="local", nproc_per_node=4, **common)
"""
SCRIPT = """
import os, torch
from airflow_torch import training

print("on", os.uname().nodename, "with", os.environ["AIRFLOW_TORCH_STORAGE"])
with training.start(seed=0) as run:
    train = run.loader("train", global_batch_size=64)
    model = run.wrap(torch.nn.Linear(2, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.resume(model=model, optimizer=optimizer, data=train)
    for _ in range(train.epoch, 2):
        for batch in train:
            loss = (model(batch["x"].double()).squeeze(1) - batch["y"]).square().mean()
            run.backward(loss)
            run.step(optimizer)
            run.log(loss=loss)
            run.checkpoint(every=8)
    run.save_model(model)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as running:
        dags = running.private / "dags"
        (dags / "fares").mkdir(parents=True)
        (dags / ".airflowignore").write_text("fares/\n")
        (dags / "fares_dag.py").write_text(DAG_FILE)
        (dags / "fares/train.py").write_text(SCRIPT)
        (dags / "fares/rules.py").write_text("def target(batch):\n    return 3 * batch['a'].to_numpy()\n")
        yield running


@pytest.fixture(scope="module")
def connect(cluster):
    with cluster.connect_server(jars=[stores.POSTGRES_DRIVER]) as connection:
        yield connection


@pytest.fixture(scope="module")
def minio(cluster):
    with stores.minio(cluster.folder, cluster.network.gateway) as store:
        yield store


def table():
    a, b = np.random.default_rng(0).normal(size=(2, ROWS))
    return pa.table({"a": a, "b": b})


def upload_table(store):
    with Location.parse(f"{store.uri}/lake/trips.parquet", store.options).staged() as draft:
        pq.write_table(table(), draft)
    return {"source": f"{store.uri}/lake"}


def run_pipeline(cluster, tmp_path_factory, source, workspace, options, **connections):
    everywhere = {"spark_conn_id": "spark", "workspace": workspace}
    if "store" in connections:
        everywhere["storage_conn_id"] = "store"
    env = {f"AIRFLOW_CONN_{name.upper()}": connection for name, connection in connections.items()}
    env["SETTINGS"] = json.dumps({"source": source, "everywhere": everywhere})
    home = new_home(tmp_path_factory, cluster.private / "dags", env=env)
    commands, finished = set(), threading.Event()

    def list_processes():
        while not finished.wait(0.5):
            commands.update(" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(list_processes)
        try:
            run = run_dag(home, "fares")
        finally:
            finished.set()

    assert run.succeeded, run.log
    assert run.results["prepare"]["rows"] == {"train": ROWS}
    assert sorted(re.findall(r"\[rank \d\] on (node-\d)", run.log)) == ["node-0"] * 2 + ["node-1"] * 2
    spread, local = (
        load(Location.parse(run.results[t]["model_uri"], options).read_bytes()) for t in ("cluster", "local")
    )
    torch.testing.assert_close(spread, local, rtol=0, atol=1e-12)
    assert run.results["cluster"]["metrics"]["loss"] < 0.01

    assert any("airflow_torch.node.torchrun" in command for command in commands)
    stored = [entry.location.read_bytes() for entry in Location.parse(workspace, options).files()]
    # The database holds the XComs and the rendered fields.
    kept = [
        file.read_bytes()
        for file in (*home.folder.rglob("*"), *cluster.folder.glob("node-?/work/*/*/std*"))
        if file.is_file()
    ]
    for content in (run.log.encode(), "\n".join(commands).encode(), *stored, *kept):
        assert stores.SECRET_CORE.encode() not in content


@pytest.mark.long
def test_from_hdfs_on_classic_spark(cluster, tmp_path, tmp_path_factory):
    with stores.hdfs(tmp_path, cluster.network.gateway) as hdfs:
        run_pipeline(
            cluster, tmp_path_factory, upload_table(hdfs), f"{hdfs.uri}/work", {}, spark=cluster.connection
        )


def test_from_minio_over_spark_connect(cluster, connect, minio, tmp_path_factory):
    source, connections = upload_table(minio), {"spark": connect, "store": minio.connection}

    run_pipeline(cluster, tmp_path_factory, source, f"{minio.uri}/work", minio.options, **connections)


@pytest.mark.long
def test_from_a_postgresql_table(cluster, connect, tmp_path, tmp_path_factory):
    with stores.postgres(tmp_path, cluster.network.gateway) as database:
        database.sql("create table trips (a float8, b float8)")
        database.sql("copy trips from stdin", "".join(f"{r['a']}\t{r['b']}\n" for r in table().to_pylist()))
        source, connections = (
            {"table": "trips", "source_conn_id": "db"},
            {"spark": connect, "db": database.connection},
        )

        run_pipeline(cluster, tmp_path_factory, source, str(tmp_path / "work"), {}, **connections)


def test_nodes_fetch_only_their_share_and_outlast_a_restart_of_the_store(
    cluster, connect, minio, tmp_path, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_CONN_SPARK", connect)
    monkeypatch.setenv("AIRFLOW_CONN_STORE", minio.connection)
    rows = 48_000
    noise = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(rows * 256), 256)
    whole = pa.table({"id": np.arange(rows), "x": noise})
    shards = [whole.slice(start, 12_000) for start in range(0, rows, 12_000)]
    dataset = write_dataset(f"{minio.uri}/big", {"train": shards}, options=minio.options)
    source = f"""
        import os, pathlib, time, torch
        from airflow_torch import training

        with training.start() as run:
            train = run.loader("train", batch_size=500)
            for epoch in range(3):
                ids = []
                for batch in train:
                    ids.append(batch["id"])
                    if epoch == 0 and len(ids) == 2:
                        print("mid-epoch")
                        while not os.path.exists({str(tmp_path / "go")!r}):
                            time.sleep(0.1)
                assert run.gather(torch.cat(ids)).sort().values.tolist() == list(range({rows}))
            pathlib.Path(os.environ["AIRFLOW_TORCH_OUTPUT"], f"{{run.rank}}.txt").write_text("done")
    """
    settings = {"spark_conn_id": "spark", "storage_conn_id": "store", "workspace": f"{minio.uri}/big"}
    task = Task(tmp_path, source, dataset=dataset.uri, launcher="spark", nnodes=2, **settings)
    before = sum(host.traffic()[0] for host in cluster.network.hosts)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(task.run)
        eventually(lambda: task.log.count("mid-epoch") == 2 or running.done(), lambda: task.log)
        minio.stop()
        (tmp_path / "go").touch()
        time.sleep(5)
        minio.start()
        output = Location.parse(running.result()["output_uri"], minio.options)

    # All that reached the two hosts, Spark's and torch's own traffic too.
    received = sum(host.traffic()[0] for host in cluster.network.hosts) - before
    ratio = received / sum(shard.size for shard in dataset.shards("train"))
    print(f"The nodes received {ratio:.2f}x the dataset")
    assert 1 <= ratio <= 1.2
    assert [file.name for file in output.children()] == ["0.txt", "1.txt"]
