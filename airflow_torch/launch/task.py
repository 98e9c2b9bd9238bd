"""All that a training needs from Airflow, which this layer does not import."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.launch.job_record import JobRecord
    from airflow_torch.launch.launcher import Connections, JobStatus
    from airflow_torch.launch.resume import TryCount
    from airflow_torch.node.events import Offset
    from airflow_torch.storage.credentials import Credentials
    from airflow_torch.storage.location import Location


class JobObserver(Protocol):
    def begin(self, try_folder: Location, record: JobRecord) -> Mapping[int, Offset] | None:
        """Returns how far it has seen that job's events, by node; None if it wants no earlier ones."""

    def observe(self, event: Mapping[str, Any], host: str) -> None: ...

    def observe_nodes(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        """`states` are the latest of each node that has ever begun; see `node.events`."""

    def observe_status(self, status: JobStatus | None, trouble: Exception | None = None) -> None:
        """The back end's last answer, and why it has given none since."""


@dataclass(frozen=True)
class JobWatcher:
    """The task or the trigger that follows a job."""

    try_number: int
    deadline: float | None  # of the task's execution_timeout
    log: Any
    report: JobObserver
    connections: Connections
    credentials: Callable[[], Credentials]
    is_alive: Callable[[], bool] = lambda: True  # whether its log still reaches Airflow
    # Airflow drops what a trigger logs just before it ends, so a trigger leaves the last lines to its task.
    logs_the_end: bool = True


@dataclass(frozen=True)
class AirflowTask:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    tries: TryCount | None
    has_outlets: bool
    supervisor_pid: int | None
    log: Any
    watcher: JobWatcher
    credentials: Callable[[], Credentials]
    workspace: Callable[[], Location]
    installation_key: Callable[[], str]
    locate: Callable[[Any], Location]  # and keeps cleanup off it, as does the next
    open_dataset: Callable[..., Dataset]  # by a reference and, for a table, its version
    mask: Callable[[Any], Any]
    secrets_in_env_and_args: Callable[[Mapping[str, str], list[str]], list[str]]
    check_stop: Callable[[], None]  # raises once the task has been killed, or has lost its supervisor
    is_stopped_by_person: Callable[[], bool]  # and not, say, by the end of its worker
    # Once this try has its job, it gets the run folder, and whether a trigger will do the following.
    on_job: Callable[[Location, bool], None] = lambda *_: None
    hidden_variables: Sequence[str] = ()  # of the task's environment, which local ranks would inherit
