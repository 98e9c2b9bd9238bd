"""model.json: how to make a model's module and its rows, and where it came from. Reading it runs no code."""

from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_torch.errors import DamagedDataError
from airflow_torch.inference.model_header import read_metadata
from airflow_torch.packaging.stored_function import StoredFunction
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location

FORMAT_VERSION = 1
RECORD_NAME = "model.json"
RECORD_KEY = "airflow_torch_record"  # in the metadata of the weights: the id of their record


@dataclass(frozen=True)
class ModelRecord:
    build: StoredFunction | None = None  # from the fitted features to the module
    transform: StoredFunction | None = None  # prepare's
    provenance: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read_beside(cls, model: Location) -> "ModelRecord":
        """`model` is the weights' file or index. An empty one for a model that has none."""
        file = model.parent / RECORD_NAME
        if not file.exists():
            return cls()
        document = check_format_version(file.read_json(), FORMAT_VERSION, file.uri)
        if read_metadata(model).get(RECORD_KEY) != document.get("id"):
            return cls()
        try:
            build, transform = (document[key] and StoredFunction(**document[key]) for key in _FUNCTIONS)
            return cls(build, transform, dict(document["provenance"]))
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedDataError(f"{file} is damaged ({error!r}). Copy the model again.") from None

    @property
    def id(self) -> str:
        return digest(asdict(self))


_FUNCTIONS = ("build", "transform")
