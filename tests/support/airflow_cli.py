"""A throw-away Airflow home, and real `airflow dags test` runs in it.

home = new_home(tmp_path_factory, dags_folder)
run = run_dag(home, "my_dag", conf={"epochs": 1})
assert run.succeeded, run.log
run.results["train"]["model_uri"]
"""

import json
import os
import secrets
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from scripts.airflow_home import AirflowHome
from tests.support.stores import postgres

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


@contextmanager
def home_on_postgres(folder, dags, env, cache=None):
    """For an Airflow with servers, whose requests fail when they wait too long for SQLite's one lock.

    Homes that are given the same `cache` folder share one migration. `results` and `states` do not work.
    """
    with postgres(folder) as database:
        # Airflow masks this password in its logs, which would hide a leak of the stores' own.
        password = secrets.token_hex(16)
        database.sql(f"CREATE ROLE airflow SUPERUSER LOGIN PASSWORD '{password}'")
        url = f"postgresql+psycopg2://airflow:{password}@{database.host}:{database.port}/postgres"
        env = {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url, **env}
        home, dump = AirflowHome(Path(folder), Path(dags), env=env), Path(cache or folder, "migrated.sql")
        with FileLock(f"{dump}.lock"):
            if dump.exists():
                database.restore(dump.read_text())
            else:
                home.migrate()
                dump.write_text(database.dump())
        yield home


def folder_of_test_run(tmp_path_factory):
    """The same for all workers."""
    root = tmp_path_factory.getbasetemp()
    return root.parent if "PYTEST_XDIST_WORKER" in os.environ else root


def run_dag(home, dag_id, conf=None):
    done = home.run("dags", "test", dag_id, *(["--conf", json.dumps(conf)] if conf else []))
    return DagRun(done.returncode == 0, done.stdout, home.results(dag_id), home.states(dag_id))


def _migrated_database(tmp_path_factory):
    """Made once in a test run, by whichever worker asks first."""
    root = folder_of_test_run(tmp_path_factory)
    template = AirflowHome(root / "migrated", root / "migrated" / "dags")
    with FileLock(root / "migrated.lock"):
        if not (root / "migrated.done").exists():
            template.migrate()
            (root / "migrated.done").touch()
    return template.database
