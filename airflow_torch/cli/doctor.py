"""`airflow-torch doctor`: checks this host and a cluster, and says how to fix each failure.

Libraries are imported inside the checks, so that a broken install is reported like any other failure.
"""

from __future__ import annotations

import platform
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow_torch.errors import AirflowTorchError, ConfigurationError
from airflow_torch.gpu.devices import Gpu, Inventory, format_size
from airflow_torch.spark.prerequisites import check_java, check_pyspark

if TYPE_CHECKING:
    from airflow_torch.storage.location import Location

_INDENT = " " * 17
_CONNECT_PORT = 15002
_CONNECT_TIMEOUT_SECONDS = 5


def doctor(
    workspace: str | None,
    storage_conn_id: str | None,
    spark_conn_id: str | None,
    slurm_conn_id: str | None,
    kubernetes_conn_id: str | None,
) -> bool:
    """Print a line for each check, and tell whether all passed. A failure does not stop the rest."""
    locate = partial(_locate_workspace, workspace, storage_conn_id)
    passed = [
        _run_check("java", check_java),
        _run_check("pyspark", _check_pyspark_loads),
        has_torch := _run_check("torch", _check_torch),
        has_gpus := _run_check("gpus", _check_gpus),
        not (has_torch and has_gpus) or _check_training(),
        writable := _run_check(
            "workspace", lambda: _check_workspace(locate()) + _ephemeral_disk_warning(workspace)
        ),
    ]
    if spark_conn_id is not None:
        passed.append(_check_cluster(spark_conn_id, locate() if writable else None))
    if slurm_conn_id is not None:
        from airflow_torch.cli.doctor_clusters import slurm_checks

        checks = slurm_checks(slurm_conn_id, locate() if writable else None)
        passed.append(all(_run_check(name, check) for name, check in checks))
    if kubernetes_conn_id is not None:
        from airflow_torch.cli.doctor_clusters import kubernetes_checks

        passed.append(all(_run_check(name, check) for name, check in kubernetes_checks(kubernetes_conn_id)))
    return all(passed)


def _run_check(name: str, check: Callable[[], str]) -> bool:
    try:
        passed, message = True, check()
    except (AirflowTorchError, OSError) as error:
        passed, message = False, str(error)
    message = _mask_secrets(message).replace("\n", f"\n{_INDENT}")
    print(f"{'ok' if passed else 'FAIL':<4}  {name:<10} {message}", flush=True)
    return passed


def _mask_secrets(text: str) -> str:
    """Until Airflow is loaded, no connection has been read."""
    if "airflow.sdk.log" not in sys.modules:
        return text
    from airflow_torch.hooks.internals import redact

    return str(redact(text))


def _check_pyspark_loads() -> str:
    found = check_pyspark()
    # Removing either package deletes files of the other, while its version stays on record.
    version = found.removeprefix("pyspark ")
    _import(
        "pyspark.sql", f"pip install --force-reinstall --no-deps pyspark=={version} pyspark-client=={version}"
    )
    return found


def _check_torch() -> str:
    fix = "pip install --force-reinstall torch"
    torch = _import("torch", fix)
    if not torch.distributed.is_available():
        raise ConfigurationError(f"torch {torch.__version__} was built without torch.distributed. Run: {fix}")
    return f"torch {torch.__version__}, GPUs: {torch.cuda.device_count() or 'none'}"


def _check_gpus() -> str:
    from airflow_torch.gpu.inventory import take_inventory

    return _describe_gpus(take_inventory())


def _check_training() -> bool:
    """Only where torch sees a GPU."""
    from airflow_torch.cli.doctor_gpus import train_on_free_gpus

    return not import_module("torch").cuda.device_count() or _run_check("training", train_on_free_gpus)


def _describe_gpus(inventory: Inventory) -> str:
    """A host without GPUs passes. One with a broken GPU fails."""
    heading = f"{inventory.host} has {len(inventory.gpus) or 'none'}. {inventory.remark}".rstrip()
    text = "\n".join([heading, *map(_describe_gpu, inventory.gpus)])
    if not all(gpu.healthy for gpu in inventory.gpus):
        raise ConfigurationError(f"{text}\nSee what nvidia-smi and dmesg say there. A reboot may fix it.")
    return text


def _describe_gpu(gpu: Gpu) -> str:
    if not gpu.healthy:
        return f"{gpu.label} is {gpu.health}"
    held = f", held by {', '.join(gpu.holders)}" if gpu.holders else ""
    free, total = format_size(gpu.free_memory), format_size(gpu.total_memory)
    return f"{gpu.label}: {gpu.name}, {free} of {total} free{held}"


def _locate_workspace(uri: str | None, storage_conn_id: str | None) -> Location:
    _import("airflow.sdk", "airflow version, and fix what it reports")
    from airflow_torch.hooks.connections.storage import storage_credentials
    from airflow_torch.hooks.internals import allow_database_access
    from airflow_torch.hooks.workspace import default_workspace
    from airflow_torch.storage.credentials import locate

    if storage_conn_id is None:
        return locate(uri or default_workspace(), {})
    with allow_database_access():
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


def _ephemeral_disk_warning(uri: str | None) -> str:
    from airflow_torch.hooks.workspace import configured_workspace, ephemeral_executors

    if uri or configured_workspace() or not (names := ephemeral_executors()):
        return ""
    return f". Tasks under {' or '.join(names)} lose their disk and refuse it: set [airflow_torch] workspace"


def _import(module: str, fix: str) -> ModuleType:
    try:
        return import_module(module)
    except Exception as error:  # a broken install can raise anything
        raise ConfigurationError(
            f"Cannot import {module} ({type(error).__name__}: {error}). Run: {fix}"
        ) from error


def _check_cluster(conn_id: str, workspace: Location | None) -> bool:
    """All in one Spark session. Without a workspace, the nodes are not asked whether they reach it."""
    passed: list[bool] = []

    def check_spark() -> str:
        try:
            from airflow_torch.hooks.internals import allow_database_access
            from airflow_torch.hooks.spark_torch import PROBE_SECONDS, SparkTorchHook

            with allow_database_access():
                hook = SparkTorchHook(conn_id)
                master = str(hook.settings().master).partition("/;")[0]
                _check_listening(master)
                with hook.probing(PROBE_SECONDS) as session:
                    passed.extend(_check_nodes(session, workspace))
                    return f"{conn_id!r} is Spark {session.version} at {master}"
        except (AirflowTorchError, OSError):
            raise
        except Exception as error:  # gRPC and py4j raise types of their own
            raise ConfigurationError(f"Spark failed ({type(error).__name__}): {str(error)[:2000]}") from error

    return _run_check("spark", check_spark) and all(passed)


def _check_listening(master: str) -> None:
    """Spark itself would try again for minutes."""
    scheme, _, addresses = master.rstrip("/").partition("://")
    if scheme not in ("spark", "sc"):
        return
    for address in addresses.split(","):
        parts = urlsplit(f"//{address}")
        try:
            socket.create_connection(
                (parts.hostname, parts.port or _CONNECT_PORT), _CONNECT_TIMEOUT_SECONDS
            ).close()
        except OSError as error:
            reason = error
        else:
            return
    raise ConfigurationError(
        f"Nothing answers at {master} ({reason}). Start Spark there, or correct the connection."
    )


def _check_nodes(session: Any, workspace: Location | None) -> list[bool]:
    from airflow_torch.gpu.inventory import take_inventory
    from airflow_torch.spark.nodes import check_nodes, describe_node, run_on_each_node

    def check_workspace(workspace: Location) -> str:
        check_nodes(session, workspace)
        return f"every node reaches {workspace}"

    nodes = run_on_each_node(session, describe_node)
    passed = [_run_check("node", partial(_check_node, host, node)) for host, node in nodes.items()]
    if all(passed):  # the other questions need the libraries
        inventories = run_on_each_node(session, take_inventory).values()
        passed += [_run_check("node gpus", partial(_describe_gpus, inventory)) for inventory in inventories]
        if workspace:
            passed.append(_run_check("workspace", partial(check_workspace, workspace)))
    return passed


def _check_node(host: str, node: dict[str, Any]) -> str:
    python = f"{host} has Python {node['python']} ({node['executable']})"
    if node["python"].split(".")[:2] != list(platform.python_version_tuple()[:2]):
        raise ConfigurationError(
            f"{python}, and this host has {platform.python_version()}. "
            "Name one of the same minor version in spark.pyspark.python."
        )
    if node["missing"]:
        raise ConfigurationError(f"{python}, which needs: pip install {' '.join(node['missing'])}")
    return f"{python} and every library"
