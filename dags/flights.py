"""Will a flight out of New York arrive late?

`flights` trains on the departures of 2013, but for its last three days. `flights_predict` scores those
whenever there is a new model.
"""

import os
from datetime import timedelta
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZipFile

from airflow.sdk import DAG, Asset, Param, task

from airflow_torch import PredictOperator, PrepareOperator, RepartitionOperator, TorchrunOperator, features

# To run on a cluster, set these two, and a workspace that its nodes can reach. docker-compose.yml does.
SPARK_CONN_ID = os.environ.get("FLIGHTS_SPARK_CONN_ID")
LAUNCHER = os.environ.get("FLIGHTS_LAUNCHER", "local")

MODEL = Asset("flight-delay-model")
HELD_BACK = "month = 12 AND day > 28"  # these days play the new flights
KNOWN_BEFORE_TAKEOFF = (
    *("carrier", "origin", "dest", "distance", "month", "hour"),
    "dayofweek(make_date(year, month, day)) AS weekday",
    "hour * 60 + minute AS departure_minute",  # by the timetable
)
DEFAULTS = {"spark_conn_id": SPARK_CONN_ID, "retries": 1, "retry_delay": timedelta(seconds=10)}


def count(default, least, most, title, description):
    return Param(default, type="integer", minimum=least, maximum=most, title=title, description=description)


FORM = {
    "source": Param(
        None,
        type=["null", "string"],
        title="Source",
        description="The path or URI of a CSV with the columns of nycflights13. Empty means the bundled one",
    ),
    "late_minutes": count(30, 1, 600, "Late from", "The delay, in minutes, that counts as late"),
    "epochs": count(4, 1, 100, "Epochs", "Passes over the training flights"),
    "learning_rate": Param(
        0.01,
        type="number",
        exclusiveMinimum=0,
        maximum=1,
        title="Learning rate",
        description="The peak of a one-cycle schedule",
    ),
    "ranks": count(2, 1, 16, "Ranks", "Training processes on each node. With GPUs, there is one for each"),
    "nodes": count(1, 1, 64, "Nodes", "Leave it at 1, unless FLIGHTS_LAUNCHER names a cluster"),
    "gpus_per_node": count(0, 0, 16, "GPUs", "On each node. With 0, training runs on the CPU"),
    "strategy": Param(
        "ddp",
        type="string",
        enum=["ddp", "averaging", "sharing", "powersgd", "fsdp", "hsdp"],
        title="Strategy",
        description="How the ranks keep their copies of the model in step",
    ),
    "start_afresh": Param(
        False,
        type="boolean",
        title="Start afresh",
        description="Build the datasets again, even if nothing has changed",
    ),
}
# True says that the functions below depend only on their arguments and code.
REUSE = "{{ not params.start_afresh }}"


@task
def find_table(params=None):
    """Stands in for your data lake: the table ships zipped in the nycflights13 package."""
    if params["source"]:
        return params["source"]
    csv = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "data", "flights.csv").expanduser()
    with ZipFile(distribution("nycflights13").locate_file("nycflights13/data/flights.csv.zip")) as archive:
        # Writing it again would make it a changed source, which is never reused.
        if not csv.exists() or csv.stat().st_size != archive.getinfo(csv.name).file_size:
            archive.extract(csv.name, csv.parent)
    return str(csv)


def past_flights(flights, late_minutes):  # Spark DataFrame -> DataFrame
    landed = flights.where(f"arr_delay IS NOT NULL AND NOT ({HELD_BACK})")
    return landed.selectExpr(*KNOWN_BEFORE_TAKEOFF, f"arr_delay >= {int(late_minutes)} AS late")


def new_flights(flights):
    return flights.where(HELD_BACK).selectExpr(
        "make_date(year, month, day) AS date", "flight", *KNOWN_BEFORE_TAKEOFF
    )


with DAG(
    "flights",
    schedule="@weekly",
    max_active_runs=1,
    doc_md=__doc__,
    default_args=DEFAULTS,
    params=FORM,
):
    rows = RepartitionOperator(
        task_id="repartition",
        source=find_table(),
        refine=past_flights,
        refine_kwargs={"late_minutes": "{{ params.late_minutes }}"},
        splits={"train": 0.9, "valid": 0.1},
        reuse=REUSE,
    )
    shards = PrepareOperator(
        task_id="prepare",
        dataset=rows.output,
        features={
            "numbers": features.Numeric(["distance", "departure_minute"]),
            "categories": features.Categorical(["carrier", "origin", "dest", "month", "weekday", "hour"]),
            "late": features.Column("late", dtype="float32"),
        },
        reuse=REUSE,
    )
    TorchrunOperator(
        task_id="train",
        code="scripts",
        script="scripts/train_flights.py",
        args=["--epochs", "{{ params.epochs }}", "--learning-rate", "{{ params.learning_rate }}"],
        dataset=shards.output,
        launcher=LAUNCHER,
        nnodes="{{ params.nodes }}",
        gpus_per_node="{{ params.gpus_per_node }}",
        nproc_per_node="{{ params.gpus_per_node or params.ranks }}",
        strategy="{{ params.strategy }}",
        outlets=[MODEL],
    )

with DAG(
    "flights_predict",
    schedule=[MODEL],
    max_active_runs=1,
    doc_md=__doc__,
    default_args=DEFAULTS,
    params={
        "source": FORM["source"],
        "gpus_per_node": count(0, 0, 16, "GPUs", "On each node. With 0, scoring runs on the CPU"),
    },
):
    PredictOperator(
        task_id="predict",
        model=MODEL,  # it brings its own code
        source=find_table(),
        refine=new_flights,
        keys=["date", "carrier", "flight", "origin"],
        reuse=True,
        gpus_per_node="{{ params.gpus_per_node }}",
    )
