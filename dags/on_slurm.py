"""Trains on Slurm, and holds no worker slot meanwhile. The job goes on if Airflow is redeployed.

The workspace must be a folder or a store that the nodes reach too.
"""

from datetime import timedelta

from airflow.sdk import DAG, Param, task

from airflow_torch import Slurm, TorchrunOperator


def text(title, description):
    return Param(None, type=["null", "string"], title=title, description=description)


FORM = {
    "folder": Param(
        "/shared/fares", type="string", title="Folder", description="For the trips. The nodes must reach it"
    ),
    "login": text("Login node", "An SSH connection. With none, sbatch runs on the worker"),
    "partition": text("Partition", "With none, the cluster's default"),
    "python": text(
        "Python", "The path of one on the nodes, with torch, numpy, pyarrow, safetensors and xxhash"
    ),
    "nodes": Param(2, type="integer", minimum=1, maximum=64, title="Nodes"),
}


@task
def write_trips(params=None):
    """Stands in for your data lake."""
    from pathlib import Path

    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    miles, minutes = np.random.default_rng(0).uniform(0, 10, (2, 20_000))
    trips = {"miles": miles, "minutes_waiting": minutes, "fare": 3 + 2.5 * miles + 0.5 * minutes}
    folder = Path(params["folder"], "trips")
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(trips), folder / "trips.parquet")
    return str(folder)


with DAG("on_slurm", schedule=None, doc_md=__doc__, params=FORM):
    TorchrunOperator(
        task_id="train",
        script="scripts/train_fares.py",
        dataset=write_trips(),
        python="{{ params.python }}",
        nnodes="{{ params.nodes }}",
        launcher=Slurm(
            conn_id="{{ params.login }}", partition="{{ params.partition }}", time_limit=timedelta(hours=1)
        ),
        deferrable=True,
        retries=3,  # a retry attaches to the job
    )
