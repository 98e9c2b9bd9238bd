"""What the environment tells a run: under the operator, under bare torchrun, or as a plain script."""

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import Manifest
from airflow_torch.errors import ConfigurationError, SignalError
from airflow_torch.inference.model_inputs import check_warm_start, trained_features
from airflow_torch.inference.weights import WeightSource
from airflow_torch.loading.loader import Loader
from airflow_torch.prepare.encoding.compatibility import vocabulary_growths
from airflow_torch.prepare.encoding.fitted import load_features
from airflow_torch.settings import environment
from airflow_torch.settings.arguments import suggest
from airflow_torch.sources.open_dataset import open_dataset
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import find_model
from airflow_torch.workspace.runs import TrainingAttempt

_DEFAULT_OUTPUT = "airflow-torch-output"


class RunEnvironment:
    def __init__(self) -> None:
        if stored := os.environ.get(environment.SETTINGS):
            self.settings = environment.RunSettings(**json.loads(stored))
        else:
            output = os.environ.get(environment.OUTPUT) or _DEFAULT_OUTPUT
            self.settings = environment.RunSettings(
                output, output, os.environ.get(environment.CHECKPOINTS, "")
            )
        self.folder = _locate(self.settings.folder)
        self.output = _locate(self.settings.output)
        # A script under a debugger should not resume from its last run unasked.
        self.checkpoints = _locate(self.settings.checkpoints) if self.settings.checkpoints else None
        self._training_loader: Loader | None = None
        self._started_from: list[Location] = []

    @property
    def training_loader(self) -> Loader | None:
        return self._training_loader

    @training_loader.setter
    def training_loader(self, loader: Loader | None) -> None:
        """One that comes after the first weights may be of another dataset than they were checked against."""
        if self._started_from and loader is not None and loader.manifest is not self.manifest:
            for model in self._started_from:
                check_warm_start(model, loader.manifest)
        self._training_loader = loader

    @property
    def is_supervised(self) -> bool:
        return self.settings.attempt > 0

    @property
    def dataset(self) -> Dataset | dict[str, str]:
        """The task's dataset, or the URIs of its named ones."""
        uris = environment.task_datasets()
        if not uris:
            raise ConfigurationError(
                "run.loader needs a dataset. Pass dataset= to the operator; for a @task.torchrun function, "
                f"write train.override(dataset=...)(). Outside Airflow, set {environment.DATASET} to its uri."
            )
        return self._first_dataset if environment.UNNAMED in uris else uris

    def choose_dataset(self, given: Any) -> Any:
        """For a Loader: the task's dataset of that name, or whatever else is given, or all the task's."""
        uris = environment.task_datasets()
        if not given:
            return self.dataset
        if not isinstance(given, str) or not uris.keys() - {environment.UNNAMED}:
            return given
        if given not in uris and re.fullmatch(r"[\w.-]+", given) and not Path(given).exists():
            raise ConfigurationError(f"The task has no dataset named {given!r}. {suggest(given, uris)}")
        return uris.get(given, given)

    @cached_property
    def _first_dataset(self) -> Dataset:
        return open_dataset(next(iter(environment.task_datasets().values())))

    @property
    def manifest(self) -> Manifest | None:
        """Of the dataset that is trained on, which need not be the operator's."""
        if self.training_loader is not None:
            return self.training_loader.manifest
        return self._first_dataset.manifest if environment.task_datasets() else None

    def find_weights(self, start_from: Any, new_weights: Sequence[str]) -> WeightSource:
        """A model to begin with, checked against the dataset."""
        model, manifest = find_model("start_from", start_from, _locate), self.manifest
        if manifest:
            check_warm_start(model, manifest)
        current = load_features(manifest.features) if manifest else {}
        self._started_from.append(model)
        return WeightSource(model, vocabulary_growths(trained_features(model), current), new_weights)

    def check_owner(self) -> None:
        """A newer try may have gone on in the same output folder."""
        if self.is_supervised and not TrainingAttempt(self.folder, self.settings.attempt).is_owner():
            raise SignalError("A newer try of this task has taken over, so this one saves no model.")

    @property
    def parent_uri(self) -> str | None:
        """Of the model that training began with. One that was resumed need not have loaded it again."""
        return self._started_from[0].uri if self._started_from else self.settings.start_from


def _locate(uri: str | os.PathLike[str]) -> Location:
    return locate(uri, environment.task_credentials())
