"""The key that tells this Airflow from others with the same workspace, and seals what it stores there."""

import os
import secrets
import time

from airflow.sdk import Variable
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse, GetVariable

VARIABLE = "airflow_torch_secret_key"
_DESCRIPTION = (
    "Made by airflow-torch. Unfinished trainings resume only while it stays the same. "
    "Do not copy it to another Airflow."
)
# Tasks that start together may each make a key. All of them take the one that was written last.
_RACE_SECONDS = 1.0


def installation_key() -> str:
    """Made on first use. An operator that is called outside any Airflow task goes by its home."""
    if getattr(task_runner, "SUPERVISOR_COMMS", None) is None:
        return os.environ.get("AIRFLOW_HOME", "")
    if key := Variable.get(VARIABLE, None):
        return key
    if _is_absent():
        Variable.set(VARIABLE, secrets.token_hex(32), _DESCRIPTION)
        time.sleep(_RACE_SECONDS)
    return Variable.get(VARIABLE)


def _is_absent() -> bool:
    """`Variable.get` says the same of a server that failed, and the key must never be replaced."""
    try:
        reply = task_runner.SUPERVISOR_COMMS.send(GetVariable(key=VARIABLE))
    except AirflowRuntimeError as error:
        reply = error.error
    return isinstance(reply, ErrorResponse) and reply.error == ErrorType.VARIABLE_NOT_FOUND
