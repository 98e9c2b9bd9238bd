"""What a prediction is asked to do, checked before Spark starts, and the key under which it is reused."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.export import check_replaceable
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.config import ScoringConfig
from airflow_torch.inference.model_inputs import FEATURES_NAME, ModelInputs
from airflow_torch.inference.model_record import RECORD_NAME
from airflow_torch.settings.arguments import is_unset
from airflow_torch.spark.settings import SparkSettings
from airflow_torch.spark.sources.config import SourceConfig
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import ListedFile, Location
from airflow_torch.workspace.model_files import files_of
from airflow_torch.workspace.usage_marks import Usage

log = logging.getLogger(__name__)

SPLIT = "train"  # as in any dataset that is not split

_FILE_NAME = "predictions.parquet"
_RULES_VERSION = 3  # raise it when the same rows and model come to give other values


@dataclass(frozen=True, kw_only=True)
class PredictConfig(SourceConfig):
    scoring: ScoringConfig
    model_files: list[ListedFile]  # as they were before anything read them
    inputs: ModelInputs
    keys: tuple[str, ...] | None  # None for every column
    gpus_per_node: int
    min_gpu_memory: int | None

    def reuse_key(self, settings: SparkSettings) -> str | None:
        """None where a change of the inputs could go unseen."""
        scoring, inputs, files = self.scoring, self.inputs, self.scoring.files
        if files and self.source_version is None:
            log.info("The files in prefetch_files may have changed. Set source_version to reuse.")
            return None
        given = scoring.transform
        transform = (given.function, given.kwargs) if given else (None, scoring.stored_transform_kwargs)
        functions = (scoring.build, scoring.build_kwargs, scoring.predict, scoring.predict_kwargs, transform)
        if (code := self.fingerprint("build, predict or transform", functions)) is None:
            return None
        own = {
            "model": [
                [entry.location.uri, entry.size, entry.revision] for entry in _weight_files(scoring.model)
            ],
            "inputs": digest([inputs.features, str(inputs.schema), inputs.input_schema]),
            "scoring": [
                _RULES_VERSION,
                code,
                files and files.columns,
                scoring.batch_size,
                self.keys,
            ],
            "stored": {role: function.digest for role, function in scoring.stored.items()},
            "folders": files and [folder.uri for folder in files.folders or ()],
            "on_gpus": self.gpus_per_node > 0,
        }
        return self._build_reuse_key("predict", settings, own)


def predictions_uri(dataset: Dataset) -> str:
    """The manifest beside this folder would trip up other readers of Parquet."""
    return (dataset.folder / SPLIT).uri


def destination_file(given: Any, locate: Callable[[str], Location]) -> Location | None:
    if is_unset(given):
        return None
    text = str(given).strip()
    if "://" not in text and not text.startswith(("/", "~", "file:")):
        raise ConfigurationError(f"destination must be an absolute path or a URI, not {text!r}.")
    return locate(text) / _FILE_NAME


def check_destination(file: Location, config: PredictConfig, usage: Usage) -> None:
    check_replaceable(file, usage)
    for listing in config.source.listings.get(None, ()):
        if listing.would_include(file):
            raise ConfigurationError(
                f"destination lies in the source {listing.location}, so the next run would score its own "
                "predictions. Choose a folder outside it."
            )


def model_files(model: Location) -> list[ListedFile]:
    beside = (entry for name in (FEATURES_NAME, RECORD_NAME) for entry in (model.parent / name).files())
    return [*_weight_files(model), *beside]


def _weight_files(model: Location) -> list[ListedFile]:
    return [entry for file in files_of(model) for entry in file.files()]


def check_same_model(config: PredictConfig) -> None:
    """Each worker loads the model for itself, at its own time."""
    for entry in config.model_files:
        file = entry.location
        if file.files() != [entry] if file.is_local else file.has_changed(entry.size, entry.revision):
            raise DataError(
                f"{file} changed while the rows were being scored, so two models may have scored them. "
                "Nothing is published, and a retry uses the new model."
            )
