"""Everything that this package uses of Airflow beyond its public interface, but for ui/internals.py.

tests/hooks/test_internals.py fails when one of these names moves.
"""

import os
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, Asset, BaseHook, Connection
from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.definitions._internal.contextmanager import DagContext
from airflow.sdk.definitions.asset import AssetRef
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import CommsDecoder, ErrorResponse, GetVariable
from airflow.sdk.execution_time.context import InletEventsAccessors

__all__ = ["AssetRef", "BaseXCom", "get_task_states", "redact"]

# A trigger has no such task instance to call it on.
get_task_states = task_runner.RuntimeTaskInstance.get_task_states

_PROCESS_CONTEXT = "_AIRFLOW_PROCESS_CONTEXT"


def is_in_task() -> bool:
    """Also true under `dag.test()`."""
    return getattr(task_runner, "SUPERVISOR_COMMS", None) is not None


def has_supervisor_process() -> bool:
    """False under `dag.test()`, which runs the task in its own process."""
    return isinstance(getattr(task_runner, "SUPERVISOR_COMMS", None), CommsDecoder)


def is_variable_missing(key: str) -> bool:
    """True only if the server says so. `Variable.get` also returns its default when the server fails."""
    try:
        reply = task_runner.SUPERVISOR_COMMS.send(GetVariable(key=key))
    except AirflowRuntimeError as error:
        reply = error.error
    return isinstance(reply, ErrorResponse) and reply.error == ErrorType.VARIABLE_NOT_FOUND


def asset_events(asset: Asset) -> Any:
    """As `context["inlet_events"][asset]`. Making the asset an inlet would draw a loop in Airflow's graph."""
    return InletEventsAccessors([asset])[asset]


@contextmanager
def allow_database_access() -> Iterator[None]:
    """Outside a task, Airflow looks for connections in its database only in a process marked as a server."""
    if _PROCESS_CONTEXT in os.environ:
        yield
        return
    os.environ[_PROCESS_CONTEXT] = "server"
    try:
        yield
    finally:
        del os.environ[_PROCESS_CONTEXT]


def get_connection(conn_id: str) -> Connection:
    try:
        return BaseHook.get_connection(conn_id)
    except ImportError as error:
        # Outside a task, Airflow 3.1.0 asks a supervisor that is not there, rather than its database.
        if "SUPERVISOR_COMMS" not in str(error):
            raise
    from airflow.models.connection import Connection as ConnectionModel

    stored = ConnectionModel.get_connection_from_secrets(conn_id)
    fields = ("conn_type", "host", "port", "schema", "login", "password", "extra")
    return Connection(conn_id=conn_id, **{name: getattr(stored, name) for name in fields})


def load_dags(file: Path) -> list[Any]:
    """Also those that the file gives no name, as in `with DAG(...):`."""
    DagContext.current_autoregister_module_name = name = "__airflow_torch_dag__"
    try:
        named = runpy.run_path(str(file), run_name=name).values()
        return [
            *(dag for dag, _ in DagContext.autoregistered_dags),
            *(one for one in named if isinstance(one, DAG)),
        ]
    finally:
        DagContext.current_autoregister_module_name = None
        DagContext.autoregistered_dags.clear()
