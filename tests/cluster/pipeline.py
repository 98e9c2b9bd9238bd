"""One DAG on two hosts, from each kind of store. Only connections, the source and the workspace differ."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from safetensors.torch import load

from airflow_torch.storage.location import Location
from tests.support import stores
from tests.support.airflow_cli import new_home, run_dag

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
    if "AIRFLOW_CONN_DB" in os.environ:
        RepartitionOperator(task_id="query", table="trips", source_conn_id="db", refine=refine, num_shards=3)
    shards = PrepareOperator(
        task_id="prepare",
        dataset=rows.output,
        transform=transform,
        features={"x": features.Numeric(["a", "b"]), "y": features.Column("y")},
    )
    ranks = settings["ranks_per_node"]
    common = {"script": "fares/train.py", "dataset": shards.output, "slot_timeout": 120}
    TorchrunOperator(task_id="cluster", launcher="spark", nnodes=2, nproc_per_node=ranks, **common)
    TorchrunOperator(task_id="local", nproc_per_node=2 * ranks, **common)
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


def write_dags(dags):
    (dags / "fares").mkdir(parents=True)
    (dags / ".airflowignore").write_text("fares/\n")
    (dags / "fares_dag.py").write_text(DAG_FILE)
    (dags / "fares/train.py").write_text(SCRIPT)
    (dags / "fares/rules.py").write_text("def target(batch):\n    return 3 * batch['a'].to_numpy()\n")


def table():
    a, b = np.random.default_rng(0).normal(size=(2, ROWS))
    return pa.table({"a": a, "b": b})


def upload_table(store):
    with Location.parse(f"{store.uri}/lake/trips.parquet", store.options).atomic_write() as draft:
        pq.write_table(table(), draft)
    return {"source": f"{store.uri}/lake"}


def run_pipeline(cluster, tmp_path_factory, source, workspace, options, ranks_per_node, **connections):
    everywhere = {"spark_conn_id": "spark", "workspace": workspace}
    if "store" in connections:
        everywhere["storage_conn_id"] = "store"
    env = {f"AIRFLOW_CONN_{name.upper()}": connection for name, connection in connections.items()}
    env["SETTINGS"] = json.dumps(
        {"source": source, "everywhere": everywhere, "ranks_per_node": ranks_per_node}
    )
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
    assert sorted(re.findall(r"\[rank \d\] on (node-\d)", run.log)) == sorted(
        ["node-0", "node-1"] * ranks_per_node
    )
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
    return run
