"""Fills a workspace quickly, through the operators' own code, and lets time pass in it."""

import os
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch import CleanupOperator, PrepareOperator, features
from airflow_torch.launch.resume import begin_attempt
from airflow_torch.operators.base import WorkspaceOperator
from airflow_torch.storage.hashing import digest
from airflow_torch.workspace.runs import mark_published, task_folder_for

EVERYTHING = {"keep_last": 0, "keep_failed_days": 0, "grace_hours": 0}
_RUN_FILES = (
    "checkpoints/try-0001-00000001-step-1/rank-0-of-1.json",
    "checkpoints/try-0001-00000001-step-1/shared.pt",
    "metric-parts/000001-1-0-00000000.jsonl",
    "metrics.jsonl",
    "fit-2/metric-parts/000001-1-0-00000000.jsonl",
    "fit-2/metrics.jsonl",
)


class FunctionTask(WorkspaceOperator):
    """A task that calls a function with itself."""

    template_fields = (*WorkspaceOperator.template_fields, "given")

    def __init__(self, *, work, given=None, **kwargs):
        super().__init__(**kwargs)
        self.work, self.given = work, given

    def _run(self, context):
        return self.work(self) or {}


class Workspace:
    def __init__(self, uri, scratch, **settings):
        self.uri, self._scratch = str(uri), scratch
        self._settings = {"workspace": self.uri, **settings}
        self.running = set()  # the ids of the DAG runs that Airflow calls live

    def run(self, operator, task_id, *, dag="dag", run="run", **arguments):
        def count(dag_id, run_ids, states):
            return len(self.running & set(run_ids))

        ti = SimpleNamespace(dag_id=dag, run_id=run, task_id=task_id, map_index=-1, get_dr_count=count)
        task = operator(task_id=task_id, **{**self._settings, **arguments})
        return WorkspaceOperator.execute.__wrapped__(task, {"ti": ti})

    def prepare(self, number, task_id="prepare", **arguments):
        """The same number gives the same dataset."""
        if not (source := self._scratch / f"source-{number}.parquet").exists():
            pq.write_table(pa.table({"n": [number] * 8}), source)
        arguments = {"dataset": source, "features": {"n": features.Column("n")}, **arguments}
        return self.run(PrepareOperator, task_id, **{"run": f"run{number}", **arguments})

    def train(self, run, *, dag="dag", dataset=None, inputs=None, fail=False, publish=False):
        """All of a training task but its ranks. Gives the run's folder."""
        folders = []

        def work(task):
            if dataset:
                task._open_dataset(dataset)
            attempt = begin_attempt(
                task_folder_for(task._workspace(), dag, run, "train", -1), inputs or {}, 0
            )
            folders.append(attempt.run_folder)
            for name in _RUN_FILES:
                (attempt.run_folder / name).write_bytes(b"{}", durable=False)
            for name in ("features.json", "model.safetensors", "plots/loss.png"):
                (attempt.output / name).write_bytes(b"{}", durable=False)
            if fail:
                raise InterruptedError
            if publish:
                mark_published(attempt.run_folder)
            attempt.mark_succeeded()
            return {"uri": attempt.run_folder.uri}

        try:
            self.run(FunctionTask, "train", dag=dag, run=run, work=work)
        except InterruptedError:
            assert fail
        return Path(folders[0].uri) if folders[0].is_local else folders[0]

    def clean(self, **arguments):
        return self.run(CleanupOperator, "clean", **arguments)

    def age(self, days):
        for path in Path(self.uri).rglob("*"):
            then = path.lstat().st_mtime_ns - int(days * 86400e9)
            os.utime(path, ns=(then, then), follow_symlinks=False)

    def marks_of(self, uri):
        return list(Path(self.uri, "usage", digest(str(Path(uri).relative_to(self.uri)))).iterdir())

    def files(self):
        return files_in(Path(self.uri))


def files_in(folder):
    return {
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file()
    }


def removed(result):
    return {line["uri"] for line in result["removed"]}
