"""Prepare's checked arguments, and the reuse key that follows from them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from airflow_torch.datasets.columns.fields import prefix_errors
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.packaging.fingerprint import fingerprint_folder, fingerprint_for_reuse
from airflow_torch.prepare.encoding.compatibility import match_features
from airflow_torch.prepare.encoding.fitted import FeatureConfig, Fitted, dump_features, fitted_class
from airflow_torch.prepare.files import FileColumns
from airflow_torch.prepare.transform import Transform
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


@dataclass(frozen=True)
class PrepareConfig:
    features: Mapping[str, FeatureConfig]
    transform: Transform | None
    compression: str
    files: FileColumns | None = None
    earlier: Mapping[str, Fitted] = field(default_factory=dict, repr=False)  # what `fitted_from` keeps
    max_bad_rows: int = 0

    def with_earlier(self, fitted: Mapping[str, Fitted]) -> "PrepareConfig":
        """With the scales and ids of these features."""
        found = match_features(fitted, self.features)
        earlier = {name: old for name, old in found.items() if old.kind == self.features[name].kind}
        for name, feature in self.features.items():
            known = earlier[name].columns if name in earlier else []
            if feature.kind != "column" and (new := [c for c in feature.columns if c not in known]):
                log.info("fitted_from has nothing for %s in feature %r, so that is fitted afresh.", new, name)
        return replace(self, earlier=earlier)

    def with_starting_points(self) -> "PrepareConfig":
        """With what the features name fetched, such as a tokenizer."""
        earlier = dict(self.earlier)
        for name, feature in self.features.items():
            with prefix_errors(f"Feature {name!r}"):
                if found := fitted_class(feature.kind).starting_point(feature, earlier.get(name)):
                    earlier[name] = found
        return replace(self, earlier=earlier)

    def reuse_key(self, dataset: Dataset, code: Path | None, check_stop: Callable[[], None]) -> str | None:
        """None if a change of the transform or a file would go unseen. Call it inside `importable(code)`."""
        transform = None
        if self.transform:
            transform = fingerprint_for_reuse("transform", (self.transform.function, self.transform.kwargs))
            if transform is None:
                return None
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
        if self.files is None:
            return digest(parts)
        revision = self.files.revision(dataset, check_stop)
        return revision and digest([*parts, self.files.columns, revision])
