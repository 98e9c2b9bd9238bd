"""A real MLflow server on loopback, from the environment that scripts/install-test-tools.sh makes for it."""

import json
import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from airflow_torch.metrics.mlflow.server import Server, tags_of
from tests.support.servers import eventually, free_port, server

PYTHON = Path(__file__).parents[2] / ".tools/mlflow/bin/python"
TOKEN = "the-token-of-the-tests"

# Its values differ each time that a step is run, as they do on a GPU.
NEVER_THE_SAME = """
    import os, pathlib, random, time
    import torch
    from airflow_torch import training

    assert not any("token-of-the" in value for value in os.environ.values())
    with training.start() as run:
        model = run.wrap(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.resume(model=model, optimizer=optimizer)
        while run.global_step < 40:
            run.backward(model(torch.ones(1)).sum())
            run.step(optimizer)
            run.log(loss=random.SystemRandom().random(), odd=float("nan"))
            run.checkpoint(every=10)
            if (hold := pathlib.Path(f"<folder>/hold-{run.global_step}")).exists():
                run._core.metrics.flush().result()  # as it does by itself twice a minute
                run._checkpoints.manager.wait()
                hold.with_suffix(".pid").write_text(str(os.getpid()))
                give_up_at = time.time() + 300
                while hold.exists() and time.time() < give_up_at:
                    time.sleep(0.05)
"""


class MlflowServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api = Server("mlflow", self.url)
        self.connection = json.dumps({"conn_type": "http", "host": self.url, "password": TOKEN})
        self._running = ExitStack()

    def start(self):
        """As `mlflow server` starts its worker, which saves importing all of MLflow once more."""
        assert PYTHON.exists(), "Run scripts/install-test-tools.sh"
        store = f"sqlite:///{self.folder}/mlflow.db"
        env = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "_MLFLOW_SERVER_FILE_STORE": store,
            "_MLFLOW_SERVER_REGISTRY_STORE": store,
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(self.folder / "artifacts"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        }
        command = [PYTHON, "-m", "uvicorn", "--port", self.port, "mlflow.server.fastapi_app:app"]
        self._process = self._running.enter_context(
            server(command, self.folder / "server.log", port=self.port, env=env, cwd=self.folder)
        )
        self.api.experiment_id("Default")  # it opens its database on the first request

    def stop(self):
        self._running.close()

    @contextmanager
    def hanging(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def runs(self, experiment, view="ACTIVE_ONLY"):
        """Each with its `tags` and `params`, the oldest first."""
        ids = [self.api.experiment_id(experiment)]
        found = self.api.post("runs/search", experiment_ids=ids, run_view_type=view).get("runs", [])
        return [{**run["info"], "tags": tags_of(run), "params": params_of(run)} for run in reversed(found)]

    def last_step(self, experiment):
        return max(
            (point[0] for run in self.runs(experiment) for point in self.history(run["run_id"])), default=0
        )

    def history(self, run_id):
        """Every point, as (step, name, value), with None for NaN."""
        latest = self.api.get("runs/get", run_id=run_id)["run"]["data"].get("metrics", [])
        query = {"run_id": run_id, "max_results": 25_000}
        return sorted(
            (int(point["step"]), point["key"], None if point["value"] == "NaN" else point["value"])
            for metric in latest
            for point in self.api.get("metrics/get-history", metric_key=metric["key"], **query)["metrics"]
        )


@contextmanager
def running_mlflow(folder):
    """As Airflow's connection "mlflow"."""
    mlflow = MlflowServer(folder)
    with patch.dict(os.environ, AIRFLOW_CONN_MLFLOW=mlflow.connection):
        try:
            mlflow.start()
            yield mlflow
        finally:
            mlflow.stop()


def held_at(folder, step):
    """The rank's process id, once it waits there."""
    file = folder / f"hold-{step}.pid"
    return int(eventually(lambda: file.exists() and file.read_text(), f"step {step}"))


def params_of(run):
    return {param["key"]: param["value"] for param in run["data"].get("params", [])}


def points_in(rows):
    """Of the lines of a metrics.jsonl."""
    return sorted((row["step"], name, value) for row in rows for name, value in row["metrics"].items())
