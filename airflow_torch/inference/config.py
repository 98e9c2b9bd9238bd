"""What to score with, and the check that it encodes rows as training did. It imports no torch."""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_inputs import FEATURES_NAME, ModelInputs
from airflow_torch.prepare.files import FileColumns
from airflow_torch.prepare.transform import Transform
from airflow_torch.settings.functions import check_kwargs
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoringConfig:
    model: Location
    build: Callable[..., Any]
    build_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    predict: Callable[..., Any] | None = None
    predict_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    transform: Transform | None = None
    files: FileColumns | None = None
    batch_size: int = 1024


def check_build(build: Any, kwargs: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    if build is None:
        raise ConfigurationError("build is needed: the model's file holds weights, and no code.")
    return build, check_kwargs("build", build, kwargs, "that makes the model", "the fitted features")


def load_checked_inputs(config: ScoringConfig) -> ModelInputs:
    inputs = ModelInputs.read_beside(config.model) or ModelInputs()
    try:
        inputs.check_saved_with(config.model)
    except ConfigurationError:
        if inputs.file_digest is not None:
            raise
        raise ConfigurationError(
            f"{config.model} was saved with a {FEATURES_NAME}, which says how its inputs are encoded, and "
            "none lies beside it. Copy both files from the same training run."
        ) from None
    if config.transform:
        _check_transform(inputs, config.transform)
    elif inputs.transform:
        raise ConfigurationError(
            f"The model was trained on rows that went through the transform {inputs.transform}, so new "
            "rows must too. Pass it as transform, with its transform_kwargs."
        )
    if not inputs.features and inputs.schema is None:
        log.info("The model has no record of a dataset, so it gets the numeric columns as they are.")
    return inputs


def _check_transform(inputs: ModelInputs, given: Transform) -> None:
    """Another function may stand in for training's, since new rows lack the label."""
    has_same_kwargs = inputs.transform_kwargs_digest in (None, given.kwargs_digest)
    if not has_same_kwargs and (given.name == inputs.transform or _has_options(given)):
        raise ConfigurationError(
            f"The model's dataset was prepared by {inputs.transform} with other transform_kwargs, so the "
            "model would get other inputs than in training. Pass the same names, values and types; a "
            "template gives text. If the difference is meant, pass another function that takes the batch "
            "alone."
        )
    if other := inputs.describe_difference(given):
        log.info("New rows go through the transform %s, where training had %s.", given.name, other)


def _has_options(transform: Transform) -> bool:
    try:
        return len(inspect.signature(transform.function, follow_wrapped=False).parameters) > 1
    except ValueError:  # a compiled function need not tell its signature
        return bool(transform.kwargs)
