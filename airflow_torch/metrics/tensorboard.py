"""The sink for TensorBoard. The task feeds it from the history, so the nodes need no tensorboard package."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import IO

from airflow_torch.errors import ConfigurationError
from airflow_torch.metrics.history import fit_folders, replay
from airflow_torch.metrics.sink import Records, Sink
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import HISTORY_NAME, TENSORBOARD, TENSORBOARD_EVENTS_NAME


class TensorBoardSink(Sink):
    def __init__(self, stream: IO[bytes]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._new_event, self._writer = Event, RecordWriter(stream)
        self._writer.write(Event(file_version="brain.Event:2").SerializeToString())

    def write(self, records: Records) -> None:
        for step, time, values in zip(records.steps, records.times, records.values, strict=True):
            event = self._new_event(step=step, wall_time=time)
            for name, value in values.items():
                event.summary.value.add(tag=name, simple_value=value)
            self._writer.write(event.SerializeToString())


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise ConfigurationError(
            "tensorboard=True needs the tensorboard package on the Airflow worker. "
            "Install airflow-torch[tensorboard]."
        )


def write_events(run: Location, check_stop: Callable[[], None]) -> Location | None:
    """Gives the folder to point TensorBoard at, or None if the run has logged nothing."""
    root = run / TENSORBOARD
    fits = [folder for folder in fit_folders(run) if (folder / HISTORY_NAME).exists()]
    for fit in fits:
        # TensorBoard shows each folder as a run of its own.
        file = (root if fit == run else root / fit.name) / TENSORBOARD_EVENTS_NAME
        with file.atomic_write() as draft, draft.open("wb") as stream:
            replay(fit, TensorBoardSink(stream), check_stop)
    return root if fits else None
