"""Gathers, on rank 0, all that is saved beside a model's weights. Nothing here may cost the weights."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from torch import nn

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.config import ROLES
from airflow_torch.inference.frameworks import SelfDescription, describe_model
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.inference.provenance import as_plain_data, describe_dataset, library_versions
from airflow_torch.masking import MASK, SecretFinder, map_nested, secrets_in_options
from airflow_torch.packaging import call
from airflow_torch.packaging.function_capture import capture_function
from airflow_torch.packaging.stored_function import StoredFunction
from airflow_torch.prepare.encoding.fitted import load_features
from airflow_torch.prepare.transform import STORED_TRANSFORM_KEY
from airflow_torch.settings.command_line import named_values
from airflow_torch.settings.environment import task_credentials, task_datasets
from airflow_torch.settings.functions import check_kwargs
from airflow_torch.storage.hashing import file_checksum
from airflow_torch.training.console import warn
from airflow_torch.training.environment import RunEnvironment

_GIVEN = ("build", "predict")  # the transform comes with the dataset


@dataclass(frozen=True)
class ModelCode:
    """The arguments of `save_model`, and of the callbacks, that say how a model is made and called."""

    build: Any = None
    build_kwargs: Any = field(default=None, repr=False)
    predict: Any = None
    predict_kwargs: Any = field(default=None, repr=False)

    def check(self) -> None:
        for role in _GIVEN:
            self.checked_kwargs(role)

    def checked_kwargs(self, role: str) -> dict[str, Any]:
        return check_kwargs(role, getattr(self, role), getattr(self, f"{role}_kwargs"), *ROLES[role])


class ModelRecorder:
    def __init__(self, environment: RunEnvironment) -> None:
        self._environment = environment
        known = [*environment.settings.secrets, *secrets_in_options(task_credentials())]
        self._secrets = SecretFinder(known, named=named_values(sys.argv[1:]))
        self._warned: set[str] = set()

    def capture(self, code: ModelCode) -> dict[str, StoredFunction]:
        """With a warning for each thing that cannot be stored."""
        stored = {}
        for role in _GIVEN:
            function = getattr(code, role)
            try:
                kwargs = code.checked_kwargs(role)
                if function is not None:
                    stored[role] = capture_function(function, kwargs, self._secrets)
            except ConfigurationError as error:
                name = getattr(function, "__name__", type(function).__name__)
                stored[role] = StoredFunction(name, problem=self._secrets.mask(str(error)).rstrip("."))
        if transform := self._transform():
            stored["transform"] = transform
        for role, function in stored.items():
            for gap in function.gaps(role):
                self._warn(gap)
        return stored

    def record(
        self, model: nn.Module, code: ModelCode, tokenizer: Any, step: int, metrics: Mapping[str, Any]
    ) -> tuple[ModelRecord, dict[str, bytes]]:
        """With the other files of the model, by name."""
        manifest, own, provenance, files = self._environment.manifest, SelfDescription(), {}, {}
        with self._or_warn("configuration and tokenizer"):
            own = describe_model(model, tokenizer, load_features(manifest.features) if manifest else {})
            files = {name: self._masked(name, content) for name, content in own.files.items()}
        stored = self.capture(code)
        if own.build and "build" not in stored:
            stored["build"] = capture_function(own.build, own.build_kwargs, self._secrets)
            for gap in stored["build"].gaps("build"):
                self._warn(gap)
        packages = sorted({name for function in stored.values() for name in function.packages})
        with self._or_warn("provenance"):
            origin = {**self._origin(), **own.provenance, "step": step, "metrics": metrics}
            provenance = as_plain_data(origin, self._secrets) | {"libraries": library_versions(packages)}
        record = ModelRecord(stored.get("build"), stored.get("transform"), stored.get("predict"), provenance)
        return record, files

    def _transform(self) -> StoredFunction | None:
        details = manifest.details if (manifest := self._environment.manifest) else {}
        if stored := details.get(STORED_TRANSFORM_KEY):
            return StoredFunction(**stored)
        problem = "an earlier release prepared the dataset; prepare it once with reuse=False"
        return StoredFunction(name, problem=problem) if (name := details.get("transform")) else None

    def _origin(self) -> dict[str, Any]:
        environment, of_task = self._environment, self._environment.settings.provenance
        datasets = list(of_task.get("datasets", ()))
        loader, manifest = environment.training_loader, environment.manifest
        if manifest and all(one["fingerprint"] != manifest.fingerprint for one in datasets):
            uri = next(iter(task_datasets().values())) if loader is None else loader.dataset_uri
            datasets.insert(0, describe_dataset("", uri, manifest))
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
        return {
            "saved_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "airflow": of_task.get("airflow"),
            "program": Path(sys.argv[0]).name if sys.argv else None,
            "arguments": call.arguments or sys.argv[1:],
            "code": of_task.get("code") or (file_checksum(script) if script.is_file() else None),
            "datasets": datasets,
            "parent": environment.parent_uri,
        }

    def _masked(self, name: str, content: bytes) -> bytes:
        """A configuration keeps whatever it was given. A vocabulary is left alone."""

        def mask(item: Any, path: str) -> Any:
            key = path.rpartition(".")[2]
            is_text = isinstance(item, str) and key != "chat_template"
            return MASK if is_text and self._secrets.is_secret(key, item) else item

        if not name.endswith("config.json"):
            return content
        masked = map_nested(document := json.loads(content), mask)
        return content if masked == document else json.dumps(masked, indent=2).encode()

    @contextmanager
    def _or_warn(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the user's objects and their libraries raise all kinds
            self._warn(f"The model is saved without its {part}: {error!r}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(self._secrets.mask(message))
