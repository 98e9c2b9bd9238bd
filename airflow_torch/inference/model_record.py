"""model-record.json: how to use a model, and where it came from. Reading it runs no code."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.inference.model_header import RECORD_KEY, RECORD_NAME, file_beside, read_metadata
from airflow_torch.packaging.stored_function import StoredFunction
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location

__all__ = ["FUNCTIONS", "RECORD_NAME", "ModelRecord", "add_final_metrics"]

FORMAT_VERSION = 1
FUNCTIONS = ("build", "transform", "predict")


@dataclass(frozen=True)
class ModelRecord:
    build: StoredFunction | None = None  # from the fitted features to the module
    transform: StoredFunction | None = None  # prepare's
    predict: StoredFunction | None = None  # from the module and a batch to the outputs
    provenance: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # the model's others, such as a tokenizer's
    id: str | None = None  # as its weights name it

    @classmethod
    def read_beside(cls, model: Location) -> "ModelRecord":
        """`model` is the weights' file or index. An empty one for a model that has none."""
        file = file_beside(model, RECORD_NAME)
        if not file.exists() or not (wanted := read_metadata(model).get(RECORD_KEY)):
            return cls()
        document = check_format_version(file.read_json(), FORMAT_VERSION, file.uri)
        if document.get("id") != wanted:  # other weights have been copied here
            return cls()
        try:
            functions: dict[str, Any] = {
                key: document[key] and StoredFunction(**document[key]) for key in FUNCTIONS
            }
            record = cls(**functions, provenance=dict(document["provenance"]), files=list(document["files"]))
            if record._digest() != document["digest"]:
                raise ValueError("its content does not match its digest")
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedDataError(f"{file} is damaged ({error!r}). Copy the model again.") from None
        return replace(record, id=wanted)

    @property
    def functions(self) -> dict[str, StoredFunction]:
        return {role: stored for role in FUNCTIONS if (stored := getattr(self, role))}

    def with_files(self, files: list[str], content_digest: str) -> "ModelRecord":
        """Its id leaves out when and where it was made, so that equal trainings give equal weight files."""
        record = replace(self, files=files)
        return replace(record, id=digest([record._digest(), content_digest, self.provenance.get("step")]))

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "digest": self._digest(), **asdict(self)}

    def _digest(self) -> str:
        return digest([{role: one.digest for role, one in self.functions.items()}, self.files])


def add_final_metrics(model: Location, metrics: Mapping[str, Any], step: int) -> None:
    """Those that were measured after it was saved, such as a test's, unless training has gone on since."""
    try:
        record = ModelRecord.read_beside(model)
    except (ConfigurationError, DamagedDataError):  # whoever loads the model is told
        return
    saved = record.provenance.get("metrics", {})
    if record.id and record.provenance.get("step") == step and saved.items() < metrics.items():
        record = replace(record, provenance=record.provenance | {"metrics": dict(metrics)})
        file_beside(model, RECORD_NAME).write_json(record.to_json())
