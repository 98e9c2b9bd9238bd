"""Registers a training's model in MLflow, once however often it is asked to, and moves an alias to it."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import airflow_torch
from airflow_torch.errors import ConfigurationError, deserialize_error
from airflow_torch.hooks.connections.mlflow import mlflow_server
from airflow_torch.hooks.mlflow_tracking import describe_run, finished
from airflow_torch.hooks.secrets import redact_secrets
from airflow_torch.hooks.task_state import TaskKey
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.metrics.mlflow.record import RunRecord
from airflow_torch.metrics.mlflow.runs import KEY_TAG, open_run
from airflow_torch.metrics.mlflow.sender import RunSender
from airflow_torch.metrics.mlflow.server import MlflowError, as_pairs
from airflow_torch.metrics.mlflow.tracker import send_unsent
from airflow_torch.settings.arguments import is_unset
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.scratch import scratch_folder
from airflow_torch.workspace.model_files import find_model

if TYPE_CHECKING:
    from airflow_torch.storage.location import Location

_ARTIFACT_PATH = "model"
_NAME = re.compile(r"[^/:@]{1,256}")
_ALIAS = re.compile(r"(?!latest$|v\d+$)[\w-]{1,255}", re.ASCII | re.IGNORECASE)
_OTHER_CREDENTIALS = re.compile(r"MLFLOW_(TRACKING_(USERNAME|PASSWORD|TOKEN)|REGISTRY_URI)")


class Registration:
    """Making one checks all that needs no server, so that a mistake shows before any contest."""

    def __init__(
        self,
        conn_id: Any,
        name: Any,
        alias: Any,
        result: Mapping[str, Any],
        locate: Callable[[Any], Location],
    ) -> None:
        if is_unset(conn_id) or is_unset(name):
            raise ConfigurationError("To register the model, pass both mlflow_conn_id and mlflow_model.")
        self._name, self._alias = str(name), None if is_unset(alias) else str(alias)
        if not _NAME.fullmatch(self._name):
            raise ConfigurationError(f"mlflow_model must be a name without / : and @, not {name!r:.300}.")
        if self._alias and not _ALIAS.fullmatch(self._alias):
            raise ConfigurationError(
                "mlflow_alias must be a word such as 'champion', and MLflow keeps 'latest' and 'v1' for "
                f"itself. It is {alias!r:.300}."
            )
        if find_spec("mlflow") is None:
            raise ConfigurationError("mlflow_model needs MLflow's client. Install airflow-torch[mlflow].")
        self._server = mlflow_server(str(conn_id))
        self._result = result
        self._run_folder = locate(result["uri"])
        self._model = find_model("model", result, locate)
        if ModelRecord.read_beside(self._model).build is None:
            raise ConfigurationError(
                f"{self._model} does not say how its module is made, so MLflow could not load it. "
                "Save it with run.save_model(model, build=...)."
            )

    def register(self, ti: Any, log: Any, check_stop: Callable[[], None]) -> dict[str, Any]:
        """A server that is down fails this, and a retry goes on from what is there."""
        server, name = self._server, self._name
        if (record := RunRecord.read(self._run_folder)) is None:  # the training had no mlflow_conn_id
            (record := describe_run(TaskKey.of(ti), None, {})).write(self._run_folder)
        send_unsent(server, self._run_folder, log, check_stop)
        key = digest([record.key, self._model.uri])
        found = server.get("model-versions/search", filter=f"tags.`{KEY_TAG}` = '{key}'")
        versions = [one["version"] for one in found.get("model_versions", ()) if one["name"] == name]
        version = min(versions, key=int) if versions else self._new_version(record, key, check_stop)
        if self._alias:
            server.post("registered-models/alias", name=name, alias=self._alias, version=version)
        log.info(
            "It is version %s of %s in MLflow%s.", version, name, f", as @{self._alias}" * bool(self._alias)
        )
        uri = f"models:/{name}/{version}"
        return {"name": name, "version": int(version), "alias": self._alias, "model_uri": uri}

    def _new_version(self, record: RunRecord, key: str, check_stop: Callable[[], None]) -> str:
        server = self._server
        if (run := open_run(server, record)["info"])["status"] != "FINISHED":
            RunSender(server, record, self._run_folder, check_stop).send(finished(self._result))
            run = open_run(server, record)["info"]
        # Under a path of its own, so that no upload changes the files of another version.
        path = f"{_ARTIFACT_PATH}-{digest([self._name, key])[:8]}"
        self._upload(run["run_id"], path, check_stop)
        try:
            server.post("registered-models/create", name=self._name)
        except MlflowError as error:
            if error.code != "RESOURCE_ALREADY_EXISTS":
                raise
        check_stop()
        made = server.post(
            "model-versions/create",
            name=self._name,
            source=f"{run['artifact_uri']}/{path}",
            run_id=run["run_id"],
            tags=as_pairs({KEY_TAG: key}),
        )
        return str(made["model_version"]["version"])

    def _upload(self, run_id: str, path: str, check_stop: Callable[[], None]) -> None:
        """In a process of its own, since MLflow's client takes credentials only from the environment."""
        env = {name: value for name, value in os.environ.items() if not _OTHER_CREDENTIALS.fullmatch(name)}
        roots = filter(None, [str(Path(airflow_torch.__file__).parents[1]), env.get("PYTHONPATH")])
        env |= {"PYTHONPATH": os.pathsep.join(roots), "MLFLOW_DISABLE_TELEMETRY": "true"}
        with scratch_folder() as folder, (output := folder / "output.log").open("wb") as stream:
            (folder / "model").mkdir()
            for file in self._model.parent.children():
                check_stop()
                if not file.is_folder():
                    file.download(folder / "model" / file.name)
            command = [
                sys.executable,
                "-m",
                "airflow_torch.inference.mlflow.upload",
                str(folder),
                run_id,
                path,
            ]
            env |= self._server.client_environment()
            with subprocess.Popen(
                command, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream
            ) as process:
                try:
                    while process.returncode is None:
                        check_stop()
                        with suppress(subprocess.TimeoutExpired):
                            process.wait(0.5)
                finally:
                    process.kill()
            if (error := folder / "error.json").exists():
                raise deserialize_error(json.loads(error.read_text()))
            if process.returncode:
                last_words = redact_secrets(output.read_text(errors="replace"))[-2000:]
                raise MlflowError(f"The model could not be stored in MLflow:\n{last_words}")
