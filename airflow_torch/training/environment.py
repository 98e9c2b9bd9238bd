"""What the environment tells a run: under the operator, under bare torchrun, or as a plain script."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import Manifest
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_inputs import ModelInputs, check_warm_start, trained_features
from airflow_torch.inference.weights import load_weights, write_model
from airflow_torch.loading.loader import Loader
from airflow_torch.prepare.encoding.compatibility import vocabulary_growths
from airflow_torch.prepare.encoding.fitted import load_features
from airflow_torch.rank.status import rank_status
from airflow_torch.settings import environment
from airflow_torch.sources.open_dataset import open_dataset
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.location import Location
from airflow_torch.training.console import info
from airflow_torch.workspace.layout import MODEL_NAME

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
        self.model_file = _locate(self.settings.output) / MODEL_NAME
        # A script under a debugger should not resume from its last run unasked.
        self.checkpoints = _locate(self.settings.checkpoints) if self.settings.checkpoints else None
        self._training_loader: Loader | None = None
        self._started_from: Location | None = None

    @property
    def training_loader(self) -> Loader | None:
        return self._training_loader

    @training_loader.setter
    def training_loader(self, loader: Loader | None) -> None:
        """One that comes after the first weights may be of another dataset than they were checked against."""
        if self._started_from and loader is not None and loader.manifest is not self._manifest:
            check_warm_start(self._started_from, loader.manifest)
        self._training_loader = loader

    @property
    def is_supervised(self) -> bool:
        return self.settings.attempt > 0

    @property
    def _has_dataset(self) -> bool:
        return bool(os.environ.get(environment.DATASET))

    @cached_property
    def dataset(self) -> Dataset:
        if not self._has_dataset:
            raise ConfigurationError(
                "run.loader needs a dataset. Pass dataset= to the operator; for a @task.torchrun function, "
                f"write train.override(dataset=...)(). Outside Airflow, set {environment.DATASET} to its uri."
            )
        location = _locate(os.environ[environment.DATASET])
        return open_dataset(location.uri, location.options)

    @property
    def _manifest(self) -> Manifest | None:
        """Of the dataset that is trained on, which need not be the operator's."""
        if self.training_loader is not None:
            return self.training_loader.manifest
        return self.dataset.manifest if self._has_dataset else None

    def load_start_from(self, model: nn.Module, *, verbose: bool) -> None:
        """Those of the operator's `start_from`, if it has one."""
        if not self.settings.start_from:
            return
        file, manifest = _locate(self.settings.start_from), self._manifest
        if manifest:
            check_warm_start(file, manifest)
        current = load_features(manifest.features) if manifest else {}
        load_weights(model, file, vocabulary_growths(trained_features(file), current))
        self._started_from, rank_status.has_loaded_start_from = file, True
        if verbose:
            info(f"Starting from the weights in {file}")

    def save_model(self, state: Mapping[str, Any]) -> None:
        inputs = ModelInputs.from_manifest(self._manifest) if self._manifest else ModelInputs()
        with rank_status.slow_io():
            write_model(self.model_file, state, inputs)
        info(f"Saved the model to {self.model_file}")


def _locate(uri: str) -> Location:
    return locate(uri, environment.task_credentials())
