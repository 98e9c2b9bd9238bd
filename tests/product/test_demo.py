import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file

from scripts.airflow_home import AirflowHome
from tests.support.airflow_cli import CHECKOUT, run_dag
from tests.support.browser import chromium, drawn
from tests.support.lineage import by_name, check_event, collector
from tests.support.serving import serve_a_copy


def demo(home, **env):
    command = [sys.executable, "-m", "scripts.demo", home]
    done = subprocess.run(command, cwd=CHECKOUT, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def events(monkeypatch):
    """Those that Airflow's OpenLineage provider sends."""
    with collector() as (env, caught):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        yield caught


@pytest.mark.slow
def test_the_demo_trains_and_scores_with_lineage_and_a_second_run_needs_no_java(
    tmp_path, tmp_path_factory, events
):
    *log, model, score = demo(tmp_path)

    assert load_file(model.removeprefix("model "))
    assert float(re.fullmatch(r"validation AUC (\S+)", score)[1]) >= 0.72
    assert any("rows/s" in line for line in log)
    assert not re.search(r"WARN |log4j|Setting default log level", (tmp_path / "demo.log").read_text())
    with closing(sqlite3.connect(tmp_path / "airflow.db")) as database:  # as `make ui` will find them
        assert database.execute("SELECT dag_id FROM dag WHERE is_paused").fetchall() == [("retrain",)]

    second_log = demo(tmp_path, JAVA_HOME="/no/java")
    assert second_log[-1] == score
    check_rows_are_accounted_for(tmp_path, log, second_log)
    results = AirflowHome(tmp_path, Path()).results("flights")
    assert (results["repartition"]["reused"], results["prepare"]["reused"]) == (True, True)

    scoring = run_dag(AirflowHome(tmp_path, CHECKOUT / "dags"), "flights_predict")
    assert scoring.succeeded, scoring.log
    assert scoring.results["predict"]["model_uri"] == results["train"]["model_uri"]
    scored = pq.read_table(scoring.results["predict"]["uri"]).to_pandas()
    assert list(scored) == ["date", "carrier", "flight", "origin", "chance_of_delay"]
    assert scored["date"].astype(str).value_counts().to_dict() == {
        "2013-12-29": 888,
        "2013-12-30": 968,
        "2013-12-31": 776,
    }
    assert scored["chance_of_delay"].between(0, 1, inclusive="neither").all()
    assert scored["chance_of_delay"].nunique() > 2000

    check_lineage(events, tmp_path, results | scoring.results)
    check_serving(tmp_path_factory.mktemp("serving"), tmp_path, results["train"]["model_uri"], scored)


def check_rows_are_accounted_for(home, *logs):
    """By the run that built the dataset, and by the one that reused it."""
    assert all("  Rows: 336,776 in, 12,010 removed by refine, 324,766 out." in log for log in logs)
    with closing(sqlite3.connect(home / "airflow.db")) as database:
        stored = database.execute("SELECT value FROM task_state_store WHERE task_id = 'repartition'")
        reports = [json.loads(value) for (value,) in stored]
    assert sorted(report["reused"] for report in reports) == [False, True]
    with chromium() as browser:
        for report in reports:
            lines = drawn(browser, "dataset.js", "DatasetView", report, "success").locator(".shares > div")
            expect(lines).to_have_text(["In the source336,776", "Removed by refine-12,010", "Out324,766"])


def check_serving(folder, home, model_uri, scored):
    flights = pd.read_csv(home / "data/flights.csv").query("month == 12 and day > 28")
    dates = pd.to_datetime(flights[["year", "month", "day"]])
    flights = flights.assign(  # as the DAG's refine does
        date=dates.dt.date,
        weekday=(dates.dt.day_of_week + 1) % 7 + 1,
        departure_minute=flights["hour"] * 60 + flights["minute"],
    ).merge(scored, validate="one_to_one")
    wanted = flights.pop("chance_of_delay").tolist()
    rows = json.loads(flights.to_json(orient="records", date_format="iso"))

    served = serve_a_copy(folder, model_uri, rows, delete=[home])

    assert len(rows) == len(scored)
    assert [row["chance_of_delay"] for row in served] == pytest.approx([*wanted, wanted[-1]], abs=1e-6)


def check_lineage(events, home, results):
    runs = {}
    for event in events:
        check_event(event)
        if event["eventType"] == "COMPLETE" and event.get("outputs"):
            runs.setdefault(event["job"]["name"], []).append(
                [by_name(event[side]) for side in ("inputs", "outputs")]
            )

    csv, asset = ("file", f"{home}/data/flights.csv"), ("airflow://default", "flight-delay-model")
    rows, shards, model, predictions = (
        ("file", f"{home}/airflow-torch/{path}")
        for path in (
            *("datasets/flights/repartition", "datasets/flights/prepare"),
            *("models/flights/train", "datasets/flights_predict/predict"),
        )
    )
    # The second run, which has reused both datasets and trained anew, draws the same graph.
    assert {job: [list(map(set, run)) for run in found] for job, found in runs.items()} == {
        "flights.repartition": [[{csv}, {rows}]] * 2,
        "flights.prepare": [[{rows}, {shards}]] * 2,
        "flights.train": [[{shards}, {model, asset}]] * 2,
        "flights_predict.predict": [[{csv, model, asset}, {predictions}]],
    }
    read, written = ({k: v for run in runs.values() for k, v in run[-1][side].items()} for side in (0, 1))
    assert all(read[name] == written[name] for name in (rows, shards, model, asset))
    assert runs["flights.repartition"][0] == runs["flights.repartition"][1]
    assert (read[csv].rows, len(read[csv].columns), read[csv].columns["carrier"]) == (336_776, 19, "string")
    for name, task in ((rows, "repartition"), (shards, "prepare"), (predictions, "predict")):
        assert written[name].rows == sum(results[task]["rows"].values())
        assert written[name].links == [results[task]["uri"]]
    assert list(written[model].columns) == list(written[shards].columns) == ["numbers", "categories", "late"]
    assert written[model].version == results["train"]["uri"] != runs["flights.train"][0][1][model].version
    assert "chance_of_delay" in written[predictions].columns
