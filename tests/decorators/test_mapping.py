"""`expand` on the decorator and on each operator, in a real Airflow."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.airflow_cli import new_home, run_dag
from tests.support.mapped import mapped_results

DAG_FILE = """
from airflow.sdk import DAG, task
from airflow_torch import ParameterAveraging, PrepareOperator, RepartitionOperator, TorchrunOperator, features

def below(frame, limit):
    return frame.where(frame.n < int(limit))

def shifted(batch, by):
    return {"n": batch["n"].to_numpy() + int(by)}

@task
def texts():
    return [{"text": "one"}, {"text": "two"}]

@task.torchrun
def echo(text, counts, ds=None, run_id=None) -> int:
    return [text, counts, run_id[:6]]

@task.torchrun
def count(dataset):
    from airflow_torch import open_dataset
    return open_dataset(dataset).to_arrow("train")["n"].to_numpy().sum()

@task
def collect(values, models, total, no_model):
    return [list(values), list(models), total, no_model]

@task
def first(results):
    return results[0]

with DAG("mapped", params={"limit": 4}, default_args={"script": "show.py", "grace_period": 5}):
    rows = RepartitionOperator.partial(task_id="rows", source="n.parquet", refine=below).expand(
        refine_kwargs=[{"limit": "{{ params.limit }}"}, {"limit": 6}]
    )
    shards = PrepareOperator.partial(
        task_id="shards", transform=shifted, transform_kwargs={"by": "{{ params.limit }}"},
        features={"n": features.Column("n")},
    ).expand(dataset=rows.output)
    one = first(shards.output)
    shown = TorchrunOperator.partial(task_id="show", args=["{{ ti.map_index }}", "\\n"]).expand_kwargs(
        [{"dataset": one, "strategy": ParameterAveraging()}, {"env": {"LIMIT": "{{ params.limit }}"}}]
    )
    echoes = echo.override(task_id="echoes").partial(counts=shards.output["rows"]).expand_kwargs(texts())
    counted = count(one)
    collect(echoes["value"], shown.output["model_uri"], counted["value"], counted["model_uri"])
"""

SCRIPT = """
import os, pathlib, sys
seen = [*sys.argv[1:], os.environ.get("AIRFLOW_TORCH_DATASET"), os.environ.get("LIMIT")]
pathlib.Path(os.environ["AIRFLOW_TORCH_OUTPUT"], "seen").write_text(repr(seen))
"""


@pytest.mark.slow
def test_every_operator_and_the_decorator_expand(tmp_path, tmp_path_factory):
    (tmp_path / "mapped.py").write_text(DAG_FILE)
    (tmp_path / "show.py").write_text(SCRIPT)
    (tmp_path / ".airflowignore").write_text("show.py")
    pq.write_table(pa.table({"n": range(10)}), tmp_path / "n.parquet")
    home = new_home(tmp_path_factory, tmp_path)

    run = run_dag(home, "mapped")

    assert run.succeeded, run.log
    counts = [{"train": 4}, {"train": 6}]
    echoes = [["one", counts, "manual"], ["two", counts, "manual"]]
    assert run.results["collect"] == [echoes, [None, None], 4 + 5 + 6 + 7, None]
    assert [Path(result["output_uri"], "seen").read_text() for result in mapped_results(home, "show")] == [
        repr(["0", "\n", mapped_results(home, "shards")[0]["uri"], None]),
        repr(["1", "\n", None, "4"]),
    ]
