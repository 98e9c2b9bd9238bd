"""What differs among the Airflow versions that this package runs on."""

from typing import TYPE_CHECKING

import airflow

_VERSION = tuple(int(part) for part in airflow.__version__.split(".")[:2])

HAS_STATE_STORE = _VERSION >= (3, 3)

if TYPE_CHECKING or _VERSION >= (3, 2):
    from airflow.sdk import conf
    from airflow.sdk.exceptions import (
        AirflowFailException,
        AirflowNotFoundException,
        AirflowSkipException,
        AirflowTaskTimeout,
        TaskDeferred,
    )
else:
    from airflow.configuration import conf
    from airflow.exceptions import (
        AirflowFailException,
        AirflowNotFoundException,
        AirflowSkipException,
        AirflowTaskTimeout,
        TaskDeferred,
    )

__all__ = [
    "HAS_STATE_STORE",
    "AirflowFailException",
    "AirflowNotFoundException",
    "AirflowSkipException",
    "AirflowTaskTimeout",
    "TaskDeferred",
    "conf",
]
