"""Finds the workspace in Airflow's configuration, and checks that it can be used."""

import os
from pathlib import Path

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.compatibility import conf
from airflow_torch.hooks.executors import temporary_executor
from airflow_torch.storage.location import Location


def configured_workspace() -> str:
    """Empty if there is none."""
    return conf.get("airflow_torch", "workspace", fallback=None) or ""


def default_workspace(executor: str | None = None) -> str:
    """`executor` is the task's own, if it names one."""
    if configured := configured_workspace():
        return configured
    folder = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "airflow-torch"
    if temporary := temporary_executor(executor):
        raise ConfigurationError(
            f"Under {temporary} a task's disk ends with the task, so the default workspace {folder} would "
            "lose every dataset and model. Set workspace, or [airflow_torch] workspace in Airflow's "
            "configuration, to a bucket or to a volume that every task mounts."
        )
    return str(folder)


def check_writable(workspace: Location) -> None:
    """Refuse a workspace that no retry would repair. A full disk or a lost network stays an OSError."""
    try:
        probe = workspace.write_probe()
    except ConfigurationError:
        raise
    except (PermissionError, FileExistsError, FileNotFoundError, NotADirectoryError) as error:
        raise ConfigurationError(
            f"Cannot write to the workspace {workspace}: {error}. "
            "Set workspace to a folder or bucket that this user may write to."
        ) from error
    probe.remove()
