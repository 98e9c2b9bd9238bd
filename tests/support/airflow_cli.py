"""A throw-away Airflow home, and real `airflow dags test` runs in it.

home = new_home(tmp_path_factory, dags_folder)
run = run_dag(home, "my_dag", conf={"epochs": 1})
assert run.succeeded, run.log
run.results["train"]["model_uri"]
"""

import json
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from scripts.airflow_home import AirflowHome

CHECKOUT = Path(__file__).parents[2]


@dataclass(frozen=True)
class DagRun:
    succeeded: bool
    log: str
    results: dict  # by task id
    states: dict  # by task id


def new_home(tmp_path_factory, dags, **settings):
    """`settings` are AirflowHome's: `python`, and `env` for connections and configuration."""
    home = AirflowHome(tmp_path_factory.mktemp("airflow"), Path(dags), **settings)
    with (
        closing(sqlite3.connect(_migrated_database(tmp_path_factory))) as template,
        closing(sqlite3.connect(home.database)) as copy,
    ):
        template.backup(copy)
    return home


def run_dag(home, dag_id, conf=None):
    done = home.run("dags", "test", dag_id, *(["--conf", json.dumps(conf)] if conf else []))
    return DagRun(done.returncode == 0, done.stdout, home.results(dag_id), home.states(dag_id))


def _migrated_database(tmp_path_factory):
    """Made once in a test run, by whichever worker asks first."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    template = AirflowHome(root / "migrated", root / "migrated" / "dags")
    with FileLock(root / "migrated.lock"):
        if not (root / "migrated.done").exists():
            template.migrate()
            (root / "migrated.done").touch()
    return template.database
