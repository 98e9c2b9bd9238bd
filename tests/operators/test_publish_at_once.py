"""Tasks that publish to one asset at once, under a real scheduler."""

import os
import signal

import pytest

from airflow_torch.storage.location import Location
from tests.support.scheduler import running_airflow
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

DAG_FILE = """
import os, time
from datetime import timedelta
from pathlib import Path
from airflow.sdk import DAG, Asset
from airflow_torch import PublishOperator

HERE = Path(__file__).parent

def linger(context, result):
    '''Between the end of execute and the event.'''
    (HERE / f"{context['run_id']}.draft").write_text(str(os.getpid()))
    (HERE / f"{context['run_id']}.draft").rename(HERE / f"{context['run_id']}.pid")
    while (HERE / f"{context['run_id']}.pid").exists() and context["params"]["lingers"]:
        time.sleep(0.1)

def model(loss):
    return {"uri": str(HERE / "run"), "model_uri": __file__, "metrics": {"loss": loss}}

rule = {"task_id": "publish", "metric": "loss", "mode": "min"}
for name in ("disk", "bucket", "killed"):
    place = {"workspace": "s3://bucket/publishers", "storage_conn_id": "store"} if name == "bucket" else {}
    with DAG(name, params={"loss": 0.0, "lingers": False}, render_template_as_native_obj=True):
        PublishOperator(
            model=model("{{ params.loss }}"), outlets=[Asset(name)], post_execute=linger, **rule, **place
        )

with DAG("mapped"):
    PublishOperator.partial(outlets=[Asset("mapped")], **rule).expand(model=[*map(model, (0.5, 0.1, 0.9))])
"""


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, s3):
    dags = tmp_path_factory.mktemp("dags")
    (dags / "contest.py").write_text(DAG_FILE)
    with running_airflow(tmp_path_factory, dags, AIRFLOW_CONN_STORE=s3.connection) as running:
        yield running


def losses(airflow, dag_id):
    query = {"source_dag_id": dag_id, "order_by": "timestamp"}
    events = airflow.api.get("/assets/events", params=query).json()["asset_events"]
    return [event["extra"]["metrics"]["loss"] for event in events]


def overlapping(airflow, dag_id, first_loss, second_loss):
    """The first has returned from `execute`, and the second has got as far as it can."""
    first = airflow.trigger(dag_id, "publish", loss=first_loss, lingers=True)
    eventually((pid := airflow.home.dags / f"{first.run_id}.pid").exists, first.log)
    second = airflow.trigger(dag_id, "publish", loss=second_loss)
    eventually(lambda: "Waiting for" in second.log() or second.details()["end_date"], second.log, pause=1)
    return first, second, pid


@pytest.mark.parametrize("dag_id", ["disk", "bucket"])
def test_the_better_model_is_the_last_event_in_either_order(airflow, s3, dag_id):
    for scores, state, events in [
        ((0.1, 0.9), "skipped", [0.1]),
        ((0.09, 0.01), "success", [0.1, 0.09, 0.01]),
    ]:
        first, second, pid = overlapping(airflow, dag_id, *scores)
        pid.unlink()
        for task in (first, second):
            task.wait_for("success", "skipped", "failed")

        assert losses(airflow, dag_id) == events
        assert second.details()["state"] == state
    if dag_id == "bucket":
        assert len(Location.parse("s3://bucket/publishers/claims", s3.options).files()) == 1


def test_a_killed_publisher_neither_blocks_nor_counts(airflow):
    _, second, pid = overlapping(airflow, "killed", 0.1, 0.9)

    os.kill(int(pid.read_text()), signal.SIGKILL)

    second.wait_for("success", "skipped", "failed")
    assert losses(airflow, "killed") == [0.9]


def test_mapped_publishers_end_with_the_best(airflow):
    url = f"/dags/mapped/dagRuns/{airflow.trigger('mapped', 'publish').run_id}"
    eventually(lambda: airflow.api.get(url).json()["end_date"], "the run to end", pause=1)

    assert airflow.api.get(url).json()["state"] == "success"
    published = losses(airflow, "mapped")
    assert (published, published[-1]) == (sorted(published, reverse=True), 0.1)
