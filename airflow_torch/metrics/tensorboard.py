"""Turns a run's metric history into an event file for TensorBoard."""

import json
import math
from collections.abc import Callable
from importlib.util import find_spec

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import HISTORY_NAME, TENSORBOARD, TENSORBOARD_EVENTS_NAME


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise ConfigurationError(
            "tensorboard=True needs the tensorboard package on the Airflow worker. "
            "Install airflow-torch[tensorboard]."
        )


def write_events(run: Location, check_stop: Callable[[], None]) -> Location | None:
    """Gives the folder to point TensorBoard at, or None if the run has logged nothing."""
    from airflow_torch.metrics.history import fit_folders

    root = run / TENSORBOARD
    fits = [folder for folder in fit_folders(run) if (folder / HISTORY_NAME).exists()]
    for fit in fits:
        # TensorBoard shows each folder as a run of its own.
        _convert(
            fit / HISTORY_NAME,
            (root if fit == run else root / fit.name) / TENSORBOARD_EVENTS_NAME,
            check_stop,
        )
    return root if fits else None


def _convert(history_file: Location, file: Location, check_stop: Callable[[], None]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with history_file.open() as history, file.atomic_write() as draft, draft.open("wb") as stream:
        records = RecordWriter(stream)
        records.write(Event(file_version="brain.Event:2").SerializeToString())
        for row in map(json.loads, history):
            check_stop()
            event = Event(step=row["step"], wall_time=row["time"])
            for name, value in row["metrics"].items():
                event.summary.value.add(tag=name, simple_value=math.nan if value is None else value)
            records.write(event.SerializeToString())
