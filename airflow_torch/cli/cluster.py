"""The part of `doctor` that covers a Spark connection, its nodes and their GPUs."""

from __future__ import annotations

import platform
import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow_torch.cli.connections import reading_connections
from airflow_torch.cli.findings import describe_gpus, report
from airflow_torch.errors import AirflowTorchError, ConfigurationError

if TYPE_CHECKING:
    from airflow_torch.storage.location import Location

_CONNECT_PORT = 15002
_REACH_SECONDS = 5


def check_cluster(conn_id: str, workspace: Location | None) -> bool:
    """All in one Spark session. Without a workspace, the nodes are not asked whether they reach it."""
    passed: list[bool] = []

    def visit() -> str:
        from airflow_torch.hooks.spark_torch import PROBE_SECONDS, SparkTorchHook

        hook = SparkTorchHook(conn_id)
        master = str(hook.settings().master).partition("/;")[0]
        _check_listening(master)
        with hook.probing(PROBE_SECONDS) as session:
            passed.extend(_check_nodes(session, workspace))
            return f"{conn_id!r} is Spark {session.version} at {master}"

    with reading_connections():
        return report("spark", partial(_guarded, visit)) and all(passed)


def _guarded(visit: Callable[[], str]) -> str:
    try:
        return visit()
    except (AirflowTorchError, OSError):
        raise
    except Exception as error:  # gRPC and py4j raise types of their own
        raise ConfigurationError(f"Spark failed ({type(error).__name__}): {str(error)[:2000]}") from error


def _check_listening(master: str) -> None:
    """Spark itself would try again for minutes."""
    scheme, _, addresses = master.rstrip("/").partition("://")
    if scheme not in ("spark", "sc"):
        return
    for address in addresses.split(","):
        parts = urlsplit(f"//{address}")
        try:
            socket.create_connection((parts.hostname, parts.port or _CONNECT_PORT), _REACH_SECONDS).close()
        except OSError as error:
            reason = error
        else:
            return
    raise ConfigurationError(
        f"Nothing answers at {master} ({reason}). Start Spark there, or correct the connection."
    )


def _check_nodes(session: Any, workspace: Location | None) -> list[bool]:
    from airflow_torch.gpu.inventory import take_inventory
    from airflow_torch.spark.nodes import check_nodes, describe_node, on_each_node

    def check_reach(workspace: Location) -> str:
        check_nodes(session, workspace)
        return f"every node reaches {workspace}"

    nodes = on_each_node(session, describe_node)
    passed = [report("node", partial(_describe_node, host, node)) for host, node in nodes.items()]
    if all(passed):  # the other questions need the libraries
        inventories = on_each_node(session, take_inventory).values()
        passed += [report("node gpus", partial(describe_gpus, inventory)) for inventory in inventories]
        if workspace:
            passed.append(report("workspace", partial(check_reach, workspace)))
    return passed


def _describe_node(host: str, node: dict[str, Any]) -> str:
    python = f"{host} has Python {node['python']} ({node['executable']})"
    if node["python"].split(".")[:2] != list(platform.python_version_tuple()[:2]):
        raise ConfigurationError(
            f"{python}, and this host has {platform.python_version()}. "
            "Name one of the same minor version in spark.pyspark.python."
        )
    if node["missing"]:
        raise ConfigurationError(f"{python}, which needs: pip install {' '.join(node['missing'])}")
    return f"{python} and every library"
