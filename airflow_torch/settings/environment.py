"""The environment variables through which a rank learns of its task."""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_torch.errors import ConfigurationError

DATASET = "AIRFLOW_TORCH_DATASET"
DATASETS = "AIRFLOW_TORCH_DATASETS"
OUTPUT = "AIRFLOW_TORCH_OUTPUT"
CHECKPOINTS = "AIRFLOW_TORCH_CHECKPOINTS"
DATA_DIR = "AIRFLOW_TORCH_DATA_DIR"
START_FROM = "AIRFLOW_TORCH_START_FROM"
SETTINGS = "AIRFLOW_TORCH_SETTINGS"
SNAPSHOT = "AIRFLOW_TORCH_SNAPSHOT"
STORAGE = "AIRFLOW_TORCH_STORAGE"

UNNAMED = ""  # among datasets by name, the only one of a task that has named none


def dataset_variable(name: str) -> str:
    return DATASET if name == UNNAMED else f"{DATASET}_{re.sub('[^A-Z0-9]', '_', name.upper())}"


def task_datasets() -> dict[str, str]:
    """Inside a rank: the URIs of the job's datasets, by name."""
    if not (named := os.environ.get(DATASETS)):
        return {UNNAMED: uri} if (uri := os.environ.get(DATASET)) else {}
    with suppress(ValueError):
        if isinstance(uris := json.loads(named), dict) and all(isinstance(one, str) for one in uris.values()):
            return uris
    raise ConfigurationError(f'{DATASETS} must be JSON, such as {{"reviews": "/data/reviews"}}.')


def task_credentials() -> dict[str, Any]:
    """Inside a rank: the job's `storage`. Elsewhere there are none."""
    return json.loads(os.environ.get(STORAGE, "{}"))


@dataclass(frozen=True)
class RunSettings:
    """What the training library needs to know. It travels in the environment, never on a command line."""

    folder: str
    output: str
    checkpoints: str
    attempt: int = 0  # counts the tries of a task, clears included; 0 outside Airflow
    use_gpus: bool | None = None  # None takes a GPU if there is one
    start_from: str | None = None
    strategy: dict[str, Any] | None = None  # from `as_strategy`; None leaves the choice to the script
    collect_stats: bool = False
    provenance: dict[str, Any] = field(default_factory=dict)  # for the model's record
    secrets: list[str] = field(default_factory=list, repr=False)  # to keep out of the model

    def to_json(self) -> str:
        return json.dumps(asdict(self))
