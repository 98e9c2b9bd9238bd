"""Runs checks on the executors' hosts. They import this before they are known to have any library."""

import importlib.util
import os
import pickle
import platform
import socket
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from airflow_torch.errors import AirflowTorchError, ConfigurationError

if TYPE_CHECKING:
    from airflow_torch.storage.location import Location

T = TypeVar("T")

# By module, the name to install.
DATA_LIBRARIES = {name: name for name in ("cloudpickle", "fsspec", "numpy", "psutil", "pyarrow", "xxhash")}
TRAINING_LIBRARIES = {"torch": "torch", "safetensors": "safetensors"}
GPU_LIBRARIES = {"pynvml": "nvidia-ml-py"}
_MAX_PROBE_TASKS = 2000


def run_on_each_node(session: SparkSession, function: Callable[[], T]) -> dict[str, T]:
    """What the function returns on each host that has an executor with a free slot, by host name."""
    # These need libraries, so only the driver may import them.
    from airflow_torch.spark.artifacts import ship_package
    from airflow_torch.spark.errors import translate_spark_errors
    from airflow_torch.spark.task_slots import stable_slot_count

    def probe(_: int) -> bytes:
        started = time.monotonic()
        try:
            answer: Any = function()
        except AirflowTorchError as error:
            answer = error
        # Holding its slot for a moment sends the other tasks elsewhere.
        time.sleep(max(0, 0.3 - (time.monotonic() - started)))
        return pickle.dumps((socket.gethostname(), answer))

    ship_package(session)
    with translate_spark_errors("probe its nodes"):
        tasks = min(stable_slot_count(session), _MAX_PROBE_TASKS)
        # Not through Arrow, so that a node without it can say so.
        results = F.udf(probe, "binary", useArrow=False)("id")
        rows = session.range(0, tasks, numPartitions=tasks).select(results).collect()
    answers = dict(sorted((pickle.loads(row[0]) for row in rows), key=lambda pair: pair[0]))
    for answer in answers.values():
        if isinstance(answer, AirflowTorchError):
            raise answer
    return answers


def describe_node() -> dict[str, Any]:
    missing = _missing_packages({**DATA_LIBRARIES, **TRAINING_LIBRARIES})
    return {"python": platform.python_version(), "executable": sys.executable, "missing": missing}


def check_nodes(
    session: SparkSession,
    workspace: "Location",
    inputs: Iterable["Location"] = (),
    libraries: dict[str, str] | None = None,
) -> None:
    """Name a missing library, or a folder that the nodes cannot reach, before any work starts."""
    from airflow_torch.spark.artifacts import is_local_session
    from airflow_torch.storage.location import store_class

    if is_local_session(session):
        return
    locations = list(inputs)
    needed = {**DATA_LIBRARIES, **(libraries or {})}
    for location in (workspace, *locations):
        if library := store_class(location.uri).library:
            needed[library.module] = library.package
    marker = workspace.write_probe()
    try:
        # Packed apart: unpacking a Location imports a library that the node may lack.
        run_on_each_node(session, partial(_check_node, needed, pickle.dumps((marker, locations))))
    finally:
        marker.remove()


def _check_node(libraries: dict[str, str], pickled_locations: bytes) -> None:
    host = socket.gethostname()
    if missing := _missing_packages(libraries):
        raise ConfigurationError(
            f"The executors' Python on {host} ({sys.executable}) lacks {', '.join(missing)}. On every node, "
            f"run: pip install {' '.join(missing)}. Or name another Python in spark.pyspark.python."
        )
    marker, locations = pickle.loads(pickled_locations)
    fix = (
        "Use a store that all hosts reach, such as s3:// or hdfs://, or a folder mounted at one path on all."
    )
    if not marker.exists():
        raise ConfigurationError(f"The Spark node {host} cannot see the workspace {marker.parent}. {fix}")
    if marker.is_local and not os.access(marker.parent.uri, os.W_OK):
        raise ConfigurationError(
            f"The executors on {host} run as user {os.getuid()}, who may not write to the workspace "
            f"{marker.parent}. Run Airflow and Spark as one user, or give both the right."
        )
    if missing_inputs := [location for location in locations if not location.exists()]:
        raise ConfigurationError(f"The Spark node {host} cannot see {missing_inputs[0]}. {fix}")


def _missing_packages(libraries: dict[str, str]) -> list[str]:
    return [package for module, package in libraries.items() if importlib.util.find_spec(module) is None]
