"""Training and whole pipelines on two hosts. They are in one file so that one cluster serves them all."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import SparkTorchHook
from airflow_torch.errors import AirflowTorchError, NodeLostError
from airflow_torch.storage.location import Location
from tests.cluster import pipeline
from tests.launch.contract import LauncherContract
from tests.support import nvml, stores
from tests.support.cluster import cluster as start_cluster
from tests.support.cluster import python_with
from tests.support.datasets import write_dataset
from tests.support.servers import eventually
from tests.support.training import (
    Task,
    assert_same_training,
    plant,
    resumable_task,
    survivors,
)
from tests.support.unbroken import FIXTURES

pytestmark = pytest.mark.slow

ON_SPARK = ["classic", "connect"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with (
        start_cluster(folder, nvml.pretend_gpus(folder / "nvml", 2)) as running,
        running.connect_server(jars=[stores.POSTGRES_DRIVER]) as connect,
        pytest.MonkeyPatch.context() as patch,
    ):
        pipeline.write_dags(running.private / "dags")
        patch.setenv("AIRFLOW_CONN_CLASSIC", running.connection)
        patch.setenv("AIRFLOW_CONN_CONNECT", connect)
        # The operators borrow this session, which spares each try the start of its executors.
        with SparkTorchHook("classic").session():
            yield running


@pytest.fixture(scope="module")
def minio(cluster):
    with stores.minio(cluster.folder, cluster.network.gateway) as store:
        yield store


dataset, unbroken = FIXTURES


def two_ranks(launcher):
    return {"launcher": "spark", "spark_conn_id": launcher, "nnodes": 2, "nproc_per_node": 1}


class TestContract(LauncherContract):
    @pytest.fixture
    def on_two_ranks(self, cluster):
        return two_ranks("classic")


def test_a_lost_executor_fails_the_try_and_the_retry_resumes(cluster, tmp_path, dataset, unbroken):
    task = resumable_task(tmp_path, dataset, grace_period=5, **two_ranks("classic"))
    executor = "next(p for p in psutil.Process().parents() if p.name() == 'java')"
    plant(tmp_path, 1, 7, f"import psutil; {executor}.kill(); time.sleep(600)")

    with pytest.raises(NodeLostError):
        task.run()
    assert not survivors(tmp_path)
    result = task.run(slot_timeout=90)

    assert result["resumed_from"] == 6
    assert_same_training(result, unbroken)


@pytest.mark.parametrize("launcher", ON_SPARK)
def test_a_killed_task_leaves_no_rank_on_either_host(cluster, tmp_path, launcher):
    source = """
        import os, signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("on", os.uname().nodename)
        time.sleep(600)
    """
    arguments = {"env": {"CONTROL": str(tmp_path)}, "grace_period": 2, "slot_timeout": 90}
    process = Task(tmp_path, source, **arguments, **two_ranks(launcher)).start()
    log = tmp_path / "task.log"
    eventually(lambda: all(f"on node-{index}" in log.read_text() for index in (0, 1)), log.read_text)
    assert len(survivors(tmp_path)) == 6  # on each host: torchrun, a rank and its child

    process.kill()
    process.wait()

    eventually(lambda: not survivors(tmp_path), "the ranks to end", seconds=45)


LISTENERS = """
    import os, psutil, torch.distributed as dist

    dist.init_process_group("gloo")
    torchrun = psutil.Process().parent()
    sockets = [one for process in (torchrun, *torchrun.children()) for one in process.net_connections()]
    with open(f"node-{dist.get_rank()}.txt", "w") as file:
        print(*{one.laddr.ip for one in sockets if one.status == "LISTEN"}, file=file)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_each_node_listens_on_its_own_address_and_keeps_what_it_writes(cluster, tmp_path):
    output = Path(Task(tmp_path, LISTENERS, **two_ranks("classic")).run()["output_uri"])

    [first], [second] = ((output / f"node-{node}.txt").read_text().split() for node in (0, 1))
    assert first != second
    assert not any(ip_address(address).is_unspecified for address in (first, second))


def test_code_is_shipped_and_shares_are_staged(cluster, tmp_path, dataset):
    code = cluster.private / "fares"
    (code / "data").mkdir(parents=True)
    (code / "data/big.bin").touch()
    (code / ".airflow-torch-ignore").write_text("data/\n")
    (code / "greeting.txt").write_text("hello")
    (code / "rules.py").write_text("def ids(table):\n    return table['id'].to_pylist()\n")
    (code / "train.py").write_text(
        "import importlib.util, json, os, sys, pyarrow as pa\nfrom pathlib import Path\nfrom fares.rules "
        "import ids\nassert not importlib.util.find_spec('airflow') and not Path('data').exists()\nrows = "
        "[i for f in Path(sys.argv[1], 'valid').iterdir() for i in "
        "ids(pa.ipc.open_file(f).read_all())]\nprint(Path('greeting.txt').read_text(), json.dumps(rows))\n"
    )
    program = {"code": str(code), "script": str(code / "train.py"), "args": ["${AIRFLOW_TORCH_DATA_DIR}"]}
    task = Task(tmp_path, dataset=dataset, stage=True, **program, **two_ranks("connect"))

    task.run()

    shares = [json.loads(line.partition("hello")[2]) for line in task.lines if "hello" in line]
    assert sorted(shares) == [list(range(19)), list(range(19, 37))]


@pytest.mark.parametrize("launcher", ON_SPARK)
def test_what_the_cluster_cannot_do_is_said_up_front(cluster, tmp_path, launcher):
    task = Task(tmp_path, "", **two_ranks(launcher))

    with pytest.raises(AirflowTorchError, match=r"needs 3 Spark task slots .* has 2\."):
        task.run(nnodes=3, slot_timeout=1)
    with pytest.raises(AirflowFailException, match=r"node-\d cannot see the workspace"):
        task.run(workspace=str(cluster.private))
    with pytest.raises(
        AirflowFailException, match=r"gpus_per_node is 1, and Spark gave the task on node-\d 0"
    ):
        task.run(gpus_per_node=1)


def test_a_cluster_with_ssl_is_refused_unless_told_otherwise(cluster, tmp_path):
    task = Task(tmp_path, "print('trained')", **two_ranks("classic"))

    with pytest.raises(AirflowFailException, match="unencrypted"):
        task.run(spark_conf={"spark.ssl.enabled": True})
    task.run(spark_conf={"spark.ssl.enabled": True, "pytorch.spark.distributor.ignoreSsl": True})
    assert "[rank 1] trained" in task.lines


def test_each_task_sees_only_the_gpus_that_spark_gave_it(cluster, tmp_path):
    source = "import os; print('sees', os.uname().nodename, os.environ['CUDA_VISIBLE_DEVICES'])"
    # Two executors on each host, with a GPU each.
    shape = {"nnodes": 4, "gpus_per_node": 1, "spark_conf": {"spark.cores.max": 4}, "slot_timeout": 120}

    process = Task(tmp_path, source, **two_ranks("classic") | shape).start()

    assert process.wait() == 0, (tmp_path / "task.log").read_text()
    seen = re.findall(r"sees (\S+) (\S+)", (tmp_path / "task.log").read_text())
    assert sorted(seen) == [(f"node-{host}", gpu) for host in "01" for gpu in "01"]


def test_a_missing_library_is_named_before_work_starts(cluster, tmp_path):
    bare = python_with(tmp_path / "python", ["numpy", "pyarrow", "psutil", "cloudpickle", "xxhash"])
    conf = {"spark.pyspark.python": str(bare), "spark.cores.max": 1}

    process = Task(
        tmp_path, "", spark_conf=conf, slot_timeout=90, **two_ranks("classic") | {"nnodes": 1}
    ).start()

    assert process.wait() == 1
    assert re.search(r"on node-\d .* lacks fsspec, torch, safetensors", (tmp_path / "task.log").read_text())


def test_a_pipeline_from_hdfs_on_classic_spark(cluster, tmp_path, tmp_path_factory):
    with stores.hdfs(tmp_path, cluster.network.gateway) as hdfs:
        source = pipeline.upload_table(hdfs)
        pipeline.run_pipeline(
            cluster, tmp_path_factory, source, f"{hdfs.uri}/work", {}, 1, spark=cluster.connection
        )


def test_a_pipeline_from_minio_and_postgresql_over_spark_connect(cluster, minio, tmp_path, tmp_path_factory):
    source, workspace = pipeline.upload_table(minio), f"{minio.uri}/work"
    connections = {"spark": os.environ["AIRFLOW_CONN_CONNECT"], "store": minio.connection}
    with stores.postgres(tmp_path, cluster.network.gateway) as database:
        database.sql("create table trips (a float8, b float8)")
        database.sql(
            "copy trips from stdin", "".join(f"{r['a']}\t{r['b']}\n" for r in pipeline.table().to_pylist())
        )

        run = pipeline.run_pipeline(
            cluster,
            tmp_path_factory,
            source,
            workspace,
            minio.options,
            2,
            db=database.connection,
            **connections,
        )

    assert run.results["query"]["rows"] == {"train": pipeline.ROWS}


def test_nodes_fetch_only_their_share_and_outlast_a_restart_of_the_store(
    cluster, minio, tmp_path, monkeypatch
):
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
    settings = {"spark_conn_id": "connect", "storage_conn_id": "store", "workspace": f"{minio.uri}/big"}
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
