"""The launchers, by their names and their settings."""

from pathlib import Path
from typing import Any, NamedTuple

from airflow_torch.gpu.devices import Inventory
from airflow_torch.launch.job_record import JobRecord
from airflow_torch.launch.kubernetes.launcher import KubernetesLauncher
from airflow_torch.launch.launcher import Connections, Launcher
from airflow_torch.launch.local import LocalLauncher
from airflow_torch.launch.monitor import JobMonitor
from airflow_torch.launch.slurm.launcher import SlurmLauncher
from airflow_torch.launch.spark import SparkLauncher
from airflow_torch.launch.task import JobWatcher
from airflow_torch.settings.arguments import as_choice
from airflow_torch.settings.launchers import launcher_name
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import JOB_FOLDER
from airflow_torch.workspace.runs import TrainingAttempt

LAUNCHERS: dict[str, type[Launcher]] = {
    kind.name: kind for kind in (LocalLauncher, SparkLauncher, SlurmLauncher, KubernetesLauncher)
}


class LauncherChoice(NamedTuple):
    kind: type[Launcher]
    settings: Any


def choose_launcher(given: Any, dag_folder: Path) -> LauncherChoice:
    """`given` is a launcher's name, or its settings."""
    kind = LAUNCHERS[as_choice("launcher", launcher_name(given), LAUNCHERS)]
    return LauncherChoice(kind, kind.check_settings(given, dag_folder))


def read_inventories(choice: LauncherChoice, connections: Connections) -> list[Inventory]:
    kind, settings = choice
    return kind(connections, kind.new_handle("", settings)).inventories(settings)


def open_monitor(
    record: JobRecord, attempt: TrainingAttempt, watcher: JobWatcher, events: Location | None = None
) -> JobMonitor:
    """`events` is their folder, if not the job's own in the workspace."""
    launcher = LAUNCHERS[record.launcher](watcher.connections, record.handle)
    return JobMonitor(record, launcher, attempt.folder, events or attempt.folder / JOB_FOLDER, watcher)
