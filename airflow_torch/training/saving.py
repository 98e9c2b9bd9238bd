"""Saves a training's model as the task's, without losing that of an earlier training in the same script."""

from collections.abc import Mapping
from typing import Any

from airflow_torch.inference.model_inputs import FEATURES_NAME
from airflow_torch.training.console import say
from airflow_torch.training.disk_full import needing_room
from airflow_torch.training.environment import RunEnvironment
from airflow_torch.workspace.layout import fit_name

_saved_by: dict[str, int] = {}  # for each model file, the training that last wrote it


def save_model(around: RunEnvironment, state: Mapping[str, Any], fit: int) -> None:
    file, folder = around.model_file, around.model_file.parent
    with needing_room("the model", folder):
        if (earlier := _saved_by.get(file.uri, fit)) != fit and file.exists():
            for name in (FEATURES_NAME, file.name):
                with (folder / name).local_copy() as path:
                    (folder / fit_name(earlier) / name).upload(path)
            say(f"The model of training {earlier} is now in {folder / fit_name(earlier)}")
        around.save_model(state)
    _saved_by[file.uri] = fit
