"""A submitted job as plain data: all that a task or trigger needs to follow it and return its result."""

from dataclasses import asdict, dataclass, field
from typing import Any

from airflow_torch.launch.launcher import Handle
from airflow_torch.storage.credentials import Credentials, locate
from airflow_torch.storage.format_version import stored_fields
from airflow_torch.workspace.layout import JOB_FOLDER, RECORD_NAME
from airflow_torch.workspace.runs import TrainingAttempt

FORMAT_VERSION = 1


@dataclass(frozen=True)
class JobRecord:
    """That of a detached job is stored before its submit. It holds no secret."""

    launcher: str
    handle: Handle
    request: str  # a digest of what was asked of the launcher
    submitted: float
    nnodes: int
    world_size: int
    grace_period: float
    orphan_timeout: float | None
    slot_timeout: float | None
    program: str
    is_function: bool
    must_load_start_from: bool
    prepared_dataset: str | None  # the one whose features go with the model
    marks: list[Any] = field(default_factory=list)  # that keep cleanup off what it needs
    job_id: str | None = None
    is_closed: bool = False  # it has ended with no result, and a task has dealt with that
    gpus_per_node: int = 0
    description: dict[str, Any] = field(default_factory=dict)  # from `describe_job`

    def write(self, attempt: TrainingAttempt) -> None:
        (attempt.folder / JOB_FOLDER / RECORD_NAME).write_json({"version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, attempt: TrainingAttempt) -> "JobRecord | None":
        if not (file := attempt.folder / JOB_FOLDER / RECORD_NAME).exists():
            return None
        fields = stored_fields(file.read_json(), FORMAT_VERSION, file.uri)
        return cls(**fields)


@dataclass(frozen=True)
class DeferredJob:
    """What a task hands to its trigger, and to itself for afterwards."""

    run_folder: str
    number: int  # of the attempt
    record: JobRecord
    deadline: float | None  # of the task's execution_timeout

    def attempt(self, credentials: Credentials) -> TrainingAttempt:
        return TrainingAttempt(locate(self.run_folder, credentials), self.number)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "DeferredJob":
        return cls(**{**fields, "record": JobRecord(**fields["record"])})
