"""`airflow-torch doctor`: checks this host and a cluster, and gives the cure for each failure."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from airflow_torch.cli.findings import describe_gpus, report
from airflow_torch.errors import ConfigurationError
from airflow_torch.spark.prerequisites import check_java, check_pyspark

if TYPE_CHECKING:
    from airflow_torch.storage.location import Location


def doctor(workspace: str | None, spark_conn_id: str | None, storage_conn_id: str | None) -> bool:
    """Print a line for each check, and tell whether all passed. A failure does not stop the rest."""
    locate = partial(_locate_workspace, workspace, storage_conn_id)
    passed = [
        report("java", check_java),
        report("pyspark", _check_pyspark_loads),
        report("torch", _check_torch),
        report("gpus", _check_gpus),
        writable := report("workspace", lambda: _check_workspace(locate()) + _remark(workspace)),
    ]
    if spark_conn_id is not None:
        from airflow_torch.cli.cluster import check_cluster

        passed.append(check_cluster(spark_conn_id, locate() if writable else None))
    return all(passed)


def _check_pyspark_loads() -> str:
    found = check_pyspark()
    # Removing either package deletes files of the other, while its version stays on record.
    version = found.removeprefix("pyspark ")
    _load(
        "pyspark.sql", f"pip install --force-reinstall --no-deps pyspark=={version} pyspark-client=={version}"
    )
    return found


def _check_torch() -> str:
    cure = "pip install --force-reinstall torch"
    torch = _load("torch", cure)
    if not torch.distributed.is_available():
        raise ConfigurationError(
            f"torch {torch.__version__} was built without torch.distributed. Run: {cure}"
        )
    return f"torch {torch.__version__}, GPUs: {torch.cuda.device_count() or 'none'}"


def _check_gpus() -> str:
    from airflow_torch.gpu.inventory import take_inventory

    return describe_gpus(take_inventory())


def _locate_workspace(uri: str | None, storage_conn_id: str | None) -> Location:
    _load("airflow.sdk", "airflow version, and mend what it reports")
    from airflow_torch.cli.connections import reading_connections
    from airflow_torch.hooks.storage import storage_credentials
    from airflow_torch.hooks.workspace import default_workspace
    from airflow_torch.storage.access import locate

    if storage_conn_id is None:
        return locate(uri or default_workspace(), {})
    with reading_connections():
        return locate(uri or default_workspace(), storage_credentials(storage_conn_id))


def _check_workspace(workspace: Location) -> str:
    from airflow_torch.hooks.workspace import check_writable

    try:
        check_writable(workspace)
    except ConfigurationError:
        raise
    except Exception as error:  # each store's client raises types of its own
        raise ConfigurationError(
            f"Cannot write to the workspace {workspace}: {error}. "
            "Check that it can be reached and has room, or set [airflow_torch] workspace to another."
        ) from error
    return f"{workspace} is writable"


def _remark(uri: str | None) -> str:
    from airflow_torch.hooks.executors import temporary_executors
    from airflow_torch.hooks.workspace import configured_workspace

    if uri or configured_workspace() or not (names := temporary_executors()):
        return ""
    return f". Tasks under {' or '.join(names)} lose their disk and refuse it: set [airflow_torch] workspace"


def _load(module: str, cure: str) -> ModuleType:
    try:
        return import_module(module)
    except Exception as error:  # a broken install can raise anything
        raise ConfigurationError(
            f"Cannot import {module} ({type(error).__name__}: {error}). Run: {cure}"
        ) from error
