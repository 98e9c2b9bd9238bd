"""This Airflow's key. It tells apart installations that share a workspace, and encrypts stored code."""

import os
import secrets
import time

from airflow.sdk import Variable

from airflow_torch.hooks.internals import is_in_task, is_variable_missing

VARIABLE = "airflow_torch_secret_key"
_DESCRIPTION = (
    "Made by airflow-torch. Unfinished trainings resume only while it stays the same. "
    "Do not copy it to another Airflow."
)
# Tasks that start together may each make a key. All of them take the one that was written last.
_RACE_SECONDS = 1.0


def installation_key() -> str:
    """Made on first use. Outside an Airflow task, AIRFLOW_HOME stands in for it."""
    if not is_in_task():
        return os.environ.get("AIRFLOW_HOME", "")
    if key := Variable.get(VARIABLE, None):
        return key
    if is_variable_missing(VARIABLE):  # an existing key must never be replaced
        Variable.set(VARIABLE, secrets.token_hex(32), _DESCRIPTION)
        time.sleep(_RACE_SECONDS)
    return Variable.get(VARIABLE)
