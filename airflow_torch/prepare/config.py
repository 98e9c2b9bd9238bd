"""Prepare's checked arguments, and the reuse key that follows from them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from airflow_torch.datasets.columns.fields import prefix_errors
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import schema_as_text
from airflow_torch.masking import SecretFinder
from airflow_torch.packaging.fingerprint import fingerprint_folder, fingerprint_for_reuse
from airflow_torch.packaging.function_capture import capture_function
from airflow_torch.packaging.stored_function import StoredFunction
from airflow_torch.prepare.drift import DriftLimits
from airflow_torch.prepare.encoding.compatibility import match_features
from airflow_torch.prepare.encoding.fitted import FeatureConfig, Fitted, dump_features, fitted_class
from airflow_torch.prepare.files import FileColumns
from airflow_torch.prepare.profile import Profile
from airflow_torch.prepare.transform import Transform
from airflow_torch.prepare.units import Unit
from airflow_torch.storage.hashing import digest

log = logging.getLogger(__name__)

# Raise it when the same arguments come to give other values, so that older datasets are not reused.
_RULES_VERSION = 3
# Stored reuse keys hold all of these for every feature, in this order. Another option needs no entry.
_KEYED_OPTIONS = {
    "standardize": True,
    "min_count": 1,
    "max_size": None,
    "max_length": None,
    "lowercase": False,
    "classes": None,
    "dtype": None,
    "fill": None,
}


class ReuseKeys(NamedTuple):
    """They are None if a change of the transform or a file would go unseen."""

    dataset: str | None
    family: str | None  # of the parts. It leaves out what is fitted, which each part is checked for
    units: list[Unit]  # whose keys also cover the files that their rows point to


@dataclass(frozen=True)
class PrepareConfig:
    features: Mapping[str, FeatureConfig]
    transform: Transform | None
    compression: str
    files: FileColumns | None = None
    earlier: Mapping[str, Fitted] = field(default_factory=dict, repr=False)  # what `fitted_from` keeps
    max_bad_rows: int = 0
    fitted_on: Profile | None = field(default=None, repr=False)  # the rows behind `fitted_from`
    max_drift: DriftLimits = field(default_factory=DriftLimits)
    secrets: SecretFinder = field(default_factory=SecretFinder, repr=False)

    def stored_transform(self) -> StoredFunction | None:
        """For the models of this dataset. Call it inside `importable(code)`."""
        if not self.transform:
            return None
        stored = capture_function(self.transform.function, self.transform.kwargs, self.secrets)
        for gap in stored.gaps("transform"):
            log.warning("%s", gap)
        return stored

    def with_earlier(self, fitted: Mapping[str, Fitted], profile: Profile | None) -> "PrepareConfig":
        """With the scales and ids of these features, and the profile of the rows that they have seen."""
        if profile is None:
            log.info(
                "fitted_from has no statistics of its rows, so drift is not checked. A model that is "
                "trained on this dataset will have them."
            )
        found = match_features(fitted, self.features)
        earlier = {name: old for name, old in found.items() if old.kind == self.features[name].kind}
        for name, feature in self.features.items():
            known = earlier[name].columns if name in earlier else []
            if feature.kind != "column" and (new := [c for c in feature.columns if c not in known]):
                log.info("fitted_from has nothing for %s in feature %r, so that is fitted afresh.", new, name)
        return replace(self, earlier=earlier, fitted_on=profile)

    def with_starting_points(self) -> "PrepareConfig":
        """With what the features name fetched, such as a tokenizer."""
        earlier = dict(self.earlier)
        for name, feature in self.features.items():
            with prefix_errors(f"Feature {name!r}"):
                if found := fitted_class(feature.kind).starting_point(feature, earlier.get(name)):
                    earlier[name] = found
        return replace(self, earlier=earlier)

    def reuse_keys(
        self, dataset: Dataset, units: list[Unit], code: Path | None, check_stop: Callable[[], None]
    ) -> ReuseKeys:
        """Call it inside `importable(code)`."""
        transform = None
        if self.transform:
            transform = fingerprint_for_reuse("transform", (self.transform.function, self.transform.kwargs))
            if transform is None:
                return ReuseKeys(None, None, units)
        features = {
            name: {"kind": feature.kind, "columns": feature.columns, **_KEYED_OPTIONS, **feature.options}
            for name, feature in self.features.items()
        }
        # Without a transform no code runs, so editing the training script beside it costs no rebuild.
        folder = fingerprint_folder(code) if code and self.transform else None
        source = dataset.manifest.fingerprint
        earlier = dump_features(self.earlier)
        parts = ["prepare", _RULES_VERSION, source, features, earlier, transform, folder, self.compression]
        if self.max_bad_rows and any(feature.kind == "image" for feature in self.features.values()):
            parts.append(self.max_bad_rows)
        schema, fetched = schema_as_text(dataset.schema), self.files and self.files.columns
        family = digest(
            ["prepare", _RULES_VERSION, schema, features, transform, folder, self.compression, fetched]
        )
        if self.files is None:
            return ReuseKeys(digest(parts), family, units)
        if (revisions := self.files.revisions([unit.readers for unit in units], check_stop)) is None:
            return ReuseKeys(None, None, units)
        units = [replace(one, key=digest([one.key, now])) for one, now in zip(units, revisions, strict=True)]
        return ReuseKeys(digest([*parts, fetched, *revisions]), family, units)
