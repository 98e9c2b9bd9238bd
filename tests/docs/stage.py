"""Runs a sample of the manual among small tables, and then the tasks that it made."""

import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from airflow.sdk import DAG
from airflow.sdk.execution_time import macros

import airflow_torch
from airflow_torch import PrepareOperator, features
from tests.docs.manual import samples
from tests.support.datasets import write_dataset

# Samples leave out the imports of these.
_KNOWN = {"DAG": DAG, **{name: getattr(airflow_torch, name) for name in airflow_torch.__all__}}
# Samples name absolute paths under these, which are moved into the test's folder.
_ROOTS = re.compile(r'"/(?=(lake|data|models)/)')
DAY = "2026-01-20"


def trips(count=600, seed=0):
    random = np.random.default_rng(seed)
    distance, hour = random.uniform(0, 4, count), random.integers(0, 24, count)
    return pa.table(
        {
            "trip_id": np.arange(count),
            "day": [f"2026-01-{row % 30 + 1:02}" for row in range(count)],
            "distance": distance,
            "miles": distance / 1.6,
            "hour": hour,
            "pickup": random.choice(["north", "south"], count),
            "dropoff": random.choice(["east", "west", "port"], count),
            "fare": distance - 0.5,
        }
    )


class Stage:
    """`claimed` are the samples that the test says it runs, and `ran` those that it has."""

    def __init__(self, folder, claimed, monkeypatch):
        self.folder = folder
        self.workspace = folder / "workspace"
        self.claimed, self.ran = list(claimed), set()
        self.dags, self.results = {}, {}
        enter = DAG.__enter__

        def remember(dag):
            dag.fileloc = str(folder / "dag.py")
            self.dags[dag.dag_id] = dag
            return enter(dag)

        monkeypatch.setattr(DAG, "__enter__", remember)
        monkeypatch.setenv("AIRFLOW__AIRFLOW_TORCH__WORKSPACE", str(self.workspace))
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.chdir(folder)

    def source(self, index=0):
        self.ran.add(name := self.claimed[index])
        return _ROOTS.sub(f'"{self.folder}/', samples()[name])

    def run(self, index=0, **given):
        """Gives the sample's globals. Tasks that it makes outside a DAG go into the DAG "around"."""
        file = self.write(f"sample_{index}.py", self.source(index))
        names = {"__name__": "__main__", "__file__": str(file), **_KNOWN, **given}
        with DAG("around"):
            exec(compile(file.read_text(), file, "exec"), names)
        return names

    def write(self, path, content):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content) if isinstance(content, str) else pq.write_table(content, file)
        return file

    def upstream(self, table):
        """Stands in for an earlier task, whose `output` is this table."""
        splits = {"train": table, "valid": table.slice(0, 50)}
        return SimpleNamespace(output=write_dataset(self.workspace, splits, kind="parquet").uri)

    def prepared_trips(self):
        chosen = {"x": features.Numeric(["distance", "hour"]), "y": features.Column("fare", dtype="float32")}
        return PrepareOperator(
            task_id="given", dataset=self.upstream(trips()).output, features=chosen
        ).execute({})

    def task(self, task_id, dag_id="around"):
        return self.dags[dag_id].get_task(task_id)

    def rendered(self, task_id, dag_id="around", **params):
        task = self.task(task_id, dag_id)
        task.render_template_fields(self._context(task, params))
        return task

    def execute(self, task_id, dag_id="around", **params):
        task = self.rendered(task_id, dag_id, **params)
        self.results[task_id] = task.execute(self._context(task, params))
        return self.results[task_id]

    def _context(self, task, params):
        ti = SimpleNamespace(
            dag_id=task.dag_id, run_id="run", task_id=task.task_id, map_index=-1, try_number=1
        )
        ti.xcom_pull = lambda task_ids, **_: self.results[task_ids]
        return {"ti": ti, "ds": DAY, "macros": macros, "params": params}
