"""What MLflow is to know of a training beside its history. With it, any task can do the sending."""

import time
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_torch.storage.format_version import stored_fields
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import MLFLOW_NAME

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Ending:
    status: str  # FINISHED, FAILED or KILLED
    is_last: bool  # no retry follows, so no step will be run again
    metrics: dict[str, float | None] = field(default_factory=dict)  # of the result
    step: int = 0
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class RunRecord:
    """It holds no secret. The first try writes it, since MLflow's parameters cannot change."""

    experiment: str
    name: str
    task: str  # a digest of the task instance
    params: dict[str, str]
    tags: dict[str, str]
    sweep: dict[str, Any] | None = None  # the key, name and tags of a mapped task's parent run
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # the tag that finds the run
    began: float = field(default_factory=time.time)
    ending: Ending | None = None  # only in a copy that waits to be sent

    def write(self, folder: Location) -> None:
        (folder / MLFLOW_NAME).write_json({"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Location) -> "RunRecord | None":
        if not (file := folder / MLFLOW_NAME).exists():
            return None
        fields = stored_fields(file.read_json(), FORMAT_VERSION, file.uri)
        return cls(**{**fields, "ending": fields["ending"] and Ending(**fields["ending"])})
