"""features.json: what a model was trained on, kept beside its weights."""

import base64
import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.attachments import FeatureStates, attachments_of
from airflow_torch.datasets.manifest import MANIFEST_NAME, Manifest, schema_as_text, schema_from_text
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.inference.model_header import file_beside, read_metadata
from airflow_torch.prepare.encoding.compatibility import changed_meanings
from airflow_torch.prepare.encoding.fitted import Fitted, load_features
from airflow_torch.prepare.profile import PROFILE_KEY, PROFILE_VERSION
from airflow_torch.prepare.transform import Transform
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import model_at

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FEATURES_NAME = "features.json"
DIGEST_KEY = "airflow_torch_features"  # in the metadata of the weights
_DETAILS = ("transform", "transform_kwargs_digest", "times", PROFILE_KEY, "input_schema")
_ONLY_IF_SET = (PROFILE_KEY, "input_schema")


@dataclass(frozen=True)
class ModelInputs:
    features: dict[str, Any] = field(default_factory=dict, repr=False)  # the fitted state, by feature name
    schema: pa.Schema | None = None  # of the dataset, if there was one
    transform: str | None = None  # the name of the function that it was prepared with
    transform_kwargs_digest: str | None = None
    times: dict[str, str] | None = None  # the kind of each column that held times before it was prepared
    # Statistics of the rows, for drift. They say nothing of the encoding, so the digest leaves them out.
    profile: Any = field(default=None, repr=False, compare=False)
    input_schema: str | None = field(default=None, repr=False)  # of the rows that prepare got, as text
    file_digest: str | None = field(default=None, compare=False)  # if it was read from a file

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "ModelInputs":
        return cls(manifest.features, manifest.schema, *map(manifest.details.get, _DETAILS))

    @classmethod
    def read_beside(cls, model: Location) -> "ModelInputs | None":
        """None for a model that a script saved by itself."""
        file = file_beside(model, FEATURES_NAME)
        if not file.exists():
            return None
        document = check_format_version(file.read_json(), FORMAT_VERSION, file.uri)
        try:
            packed = document.get("schema")
            schema = schema_from_text(packed) if packed else None
            details = {key: document.get(key) for key in _DETAILS}
            files = {name: base64.b64decode(text) for name, text in document.get("attachments", {}).items()}
            features = FeatureStates.of(document["features"], files)
            return cls(features, schema, **details, file_digest=_digest(document))
        except (AttributeError, KeyError, ValueError, OSError) as error:
            raise DamagedDataError(f"{file} is damaged ({error!r}). Train the model again.") from None

    def describe_difference(self, given: Transform) -> str | None:
        """What training had in place of this transform, as far as is known."""
        if self.transform is None:
            return None if self.schema is None else "no transform"
        if self.transform != given.name:
            return f"the transform {self.transform}"
        is_same = self.transform_kwargs_digest in (None, given.kwargs_digest)
        return None if is_same else "other transform_kwargs"

    def check_saved_with(self, model: Location) -> None:
        """Weights that name no digest pass."""
        if read_metadata(model).get(DIGEST_KEY, self.file_digest) != self.file_digest:
            raise ConfigurationError(
                f"{model} was saved with another {FEATURES_NAME} than the one beside it, so its inputs would "
                "be encoded wrongly. Copy both files from the same training run."
            )

    def write_beside(self, model: Location) -> None:
        (model.parent / FEATURES_NAME).write_json(self._document())

    def digest(self) -> str:
        """For the weights to carry."""
        return _digest(self._document())

    def _document(self) -> dict[str, Any]:
        schema = None if self.schema is None else schema_as_text(self.schema)
        details = {
            key: getattr(self, key) for key in _DETAILS if key not in _ONLY_IF_SET or getattr(self, key)
        }
        # Within the file, so that a model stays its weights and one file beside them.
        if files := attachments_of(self.features).values():
            details["attachments"] = {file.name: base64.b64encode(file.read()).decode() for file in files}
        return {"version": FORMAT_VERSION, "features": self.features, "schema": schema, **details}


def record_features(model: Location, manifest: Manifest) -> None:
    """For weights that a script has saved by itself, so that their ids can be kept and checked too."""
    if manifest.features and not (model.parent / FEATURES_NAME).exists():
        ModelInputs.from_manifest(manifest).write_beside(model)


def trained_features(model: Location) -> dict[str, Fitted]:
    """Empty for a model that has no record of them."""
    if (inputs := ModelInputs.read_beside(model)) is None:
        return {}
    inputs.check_saved_with(model)
    return load_features(inputs.features)


def load_fitted_from(
    given: Any, locate: Callable[[str | os.PathLike[str]], Location]
) -> tuple[dict[str, Fitted], Any]:
    """The features and the profile of a model or a prepared dataset, named by a task's result or a URI."""
    uri = given.get("model_uri", given.get("uri")) if isinstance(given, Mapping) else given
    place, features = locate(uri) if isinstance(uri, str | os.PathLike) else None, {}
    profile = None
    if place and (model := model_at(place)):
        if inputs := ModelInputs.read_beside(model):
            inputs.check_saved_with(model)
            features, profile = load_features(inputs.features), inputs.profile
    elif place and (place / MANIFEST_NAME).exists():
        manifest = Manifest.read(place)
        features, profile = load_features(manifest.features), manifest.details.get(PROFILE_KEY)
        profile = profile and {**profile, "of_dataset": True}
    if not features:
        raise ConfigurationError(
            f"fitted_from finds no fitted features in {str(place or given)!r:.300}. Pass a training's "
            "result or model_uri, or a dataset that was prepared with features; or None, to fit afresh."
        )
    log.info("Keeping the scales and ids of %s.", place)
    return features, profile and check_format_version(profile, PROFILE_VERSION, f"The profile of {place}")


def check_warm_start(model: Location, manifest: Manifest) -> None:
    """Refuse a dataset in which an id or a column means something else than the model has learnt."""
    if change := next(changed_meanings(trained_features(model), load_features(manifest.features)), None):
        raise ConfigurationError(f"The model in start_from, {model}, would misread this dataset. {change}")


def _digest(document: Any) -> str:
    """Of the content, so that a tool may lay the file out anew."""
    return digest(json.dumps({k: v for k, v in document.items() if k != PROFILE_KEY}, sort_keys=True))
