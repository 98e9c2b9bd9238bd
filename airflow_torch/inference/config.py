"""What to score with, and the check that it encodes rows as training did. It imports no torch."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.model_inputs import FEATURES_NAME, ModelInputs
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.packaging.stored_function import StoredFunction
from airflow_torch.prepare.files import FileColumns
from airflow_torch.prepare.transform import Transform
from airflow_torch.settings.functions import check_kwargs
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

# The user's functions: what each is for, and what it takes.
ROLES = {
    "build": ("that makes the model", "the fitted features"),
    "predict": ("that gives tensors", "the model", "a batch"),
    "transform": ("of an Arrow batch", "a batch"),
}


@dataclass(frozen=True)
class ScoringConfig:
    model: Location
    build: Callable[..., Any] | None = None
    build_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    predict: Callable[..., Any] | None = None
    predict_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    transform: Transform | None = None
    files: FileColumns | None = None
    batch_size: int = 1024
    # The model's own functions, in place of those that were not given. They travel as data.
    stored: Mapping[str, StoredFunction] = field(default_factory=dict)
    stored_transform_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_arguments(cls, model: Location, given: Mapping[str, Any], **others: Any) -> "ScoringConfig":
        """`given` has each of ROLES and its kwargs. Those without a function are for the stored one."""
        kwargs = {role: _check_role(role, given[role], given[f"{role}_kwargs"]) for role in ROLES}
        if given["transform"] is None:
            others["stored_transform_kwargs"] = kwargs["transform"]
        else:
            others["transform"] = Transform(given["transform"], kwargs["transform"])
        return cls(model, given["build"], kwargs["build"], given["predict"], kwargs["predict"], **others)

    def lacking(self, roles: Collection[str] = ROLES) -> dict[str, StoredFunction]:
        """The functions that the model stores, and that were not given."""
        record = ModelRecord.read_beside(self.model)
        found = {role: getattr(record, role) for role in roles if getattr(self, role) is None}
        return {role: function for role, function in found.items() if function}

    def with_stored_code(self, roles: Collection[str] = ROLES) -> "ScoringConfig":
        """It runs none of it."""
        for role, function in (stored := self.lacking(roles)).items():
            function.check(role, self.kwargs_of(role))
        return replace(self, stored=stored)

    def loaded(self, inputs: ModelInputs) -> "ScoringConfig":
        """Runs the stored code, and puts its functions in their places."""
        found: dict[str, Any] = {}
        for role, stored in self.stored.items():
            function, kwargs = stored.load(role, self.kwargs_of(role))
            if role != "transform":
                found |= {role: function, f"{role}_kwargs": _check_role(role, function, kwargs)}
                continue
            found[role] = Transform(function, kwargs)
            if self.stored_transform_kwargs:
                _check_transform(inputs, found[role])
        return replace(self, **found, stored={}, stored_transform_kwargs={})

    def kwargs_of(self, role: str) -> Mapping[str, Any]:
        """Those that are laid over a stored function's own."""
        return self.stored_transform_kwargs if role == "transform" else getattr(self, f"{role}_kwargs")

    @property
    def has_transform(self) -> bool:
        return self.transform is not None or "transform" in self.stored


def check_build(build: Any, kwargs: Any) -> tuple[Callable[..., Any] | None, dict[str, Any]]:
    return build, _check_role("build", build, kwargs)


def _check_role(role: str, function: Any, kwargs: Any) -> dict[str, Any]:
    if function is None and isinstance(kwargs, Mapping):
        return dict(kwargs)
    return check_kwargs(role, function, kwargs, *ROLES[role])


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
    if config.build is None and "build" not in config.stored:
        raise ConfigurationError(
            f"build is needed: {config.model} holds weights, and no code. Pass the function that makes the "
            "module, or save the model with run.save_model(model, build=...) and copy its whole folder."
        )
    for role in ROLES:
        if config.kwargs_of(role) and getattr(config, role) is None and role not in config.stored:
            raise ConfigurationError(f"{role}_kwargs is set, but {role} is not. Pass the function too.")
    if config.transform:
        _check_transform(inputs, config.transform)
    elif inputs.transform and not config.has_transform:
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
