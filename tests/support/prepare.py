"""Runs PrepareOperator on small tables, without a DAG."""

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch import PrepareOperator, open_dataset


def run_prepare(workspace, dataset, **arguments):
    return PrepareOperator(task_id="prepare", workspace=workspace, dataset=dataset, **arguments).execute({})


def stored(result, split="train"):
    return open_dataset(result).to_arrow(split).to_pydict()


def files_under(workspace):
    return [path for path in (workspace / "datasets").rglob("*") if path.is_file()]


def land(folder, day, /, **columns):
    pq.write_table(pa.table(columns), folder / f"day-{day:03}.parquet")
