"""Copies a dataset's rows into one Parquet file outside the workspace.

Every store replaces one file in one step, which none does for a folder. The file's footer marks it as ours.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.writer import parquet_writer
from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.disk_full import explain_disk_full
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location, is_inside, resolve_location
from airflow_torch.workspace.layout import DATASETS, RUNS
from airflow_torch.workspace.usage import find_enclosing_folders
from airflow_torch.workspace.usage_marks import Usage

FORMAT_VERSION = 1
_MARK = b"airflow_torch"
_OWN_DESTINATION = (
    "Give each task and map index a destination of its own, such as one that ends in {{ ti.map_index }}."
)


def check_outside_workspaces(file: Location, workspace: Location) -> None:
    in_this_one = any(is_inside(file, workspace / name) for name in (RUNS, DATASETS))
    if in_this_one or any(find_enclosing_folders(resolve_location(file.parent))):
        raise ConfigurationError(
            f"destination {file.parent} lies in a workspace's {RUNS}/ or {DATASETS}/, where a cleanup "
            "may delete it. Choose a folder outside them."
        )


def check_replaceable(file: Location, user: Usage) -> dict[str, Any] | None:
    """The file's mark, or None if there is no file. Only one that this task may replace passes."""
    advice = "Move it away, or choose another destination."
    if file.parent.exists() and not file.parent.is_folder():
        raise ConfigurationError(f"destination must be a folder, and {file.parent} is a file. {advice}")
    if not file.exists():
        return None
    if (mark := None if file.is_folder() else _read_mark(file)) is None:
        raise ConfigurationError(f"{file} was not written by airflow-torch, so it is not replaced. {advice}")
    found = check_format_version(json.loads(mark), FORMAT_VERSION, file.uri)
    other = found.get("writer") or {}
    is_same_run = (other.get("dag_id"), other.get("run_id")) == (user.dag_id, user.run_id)
    if is_same_run and other != _writer(user):
        index = f", map index {other['map_index']}," if other["map_index"] >= 0 else ""
        raise ConfigurationError(
            f"The task {other['task_id']!r}{index} of this DAG run wrote {file}, and replacing it would lose "
            f"those rows. {_OWN_DESTINATION} If those rows are not wanted, delete the file."
        )
    return found


def export(dataset: Dataset, file: Location, user: Usage) -> None:
    """A later DAG run writes even the same rows again, so that its other tasks see whose they are."""
    mark = {"version": FORMAT_VERSION, "fingerprint": dataset.manifest.fingerprint, "writer": _writer(user)}
    if check_replaceable(file, user) == mark:
        return
    blocks = (reader.read(index) for reader, index in dataset.blocks())
    first = next(blocks)
    with explain_disk_full(file), ExitStack() as until_replaced, file.atomic_write(durable=True) as draft:
        with parquet_writer(draft, first, "snappy") as writer:
            for block in chain([first], blocks):
                writer.write_table(block, row_group_size=block.num_rows)
            writer.add_key_value_metadata({_MARK: json.dumps(mark)})
        until_replaced.enter_context(_exclusive_write(file, user))
        check_replaceable(file, user)  # another task may have ended during the copy


@contextmanager
def _exclusive_write(file: Location, user: Usage) -> Iterator[None]:
    """Each task shows itself before it looks for others of its DAG run, so of two, one sees the other."""
    prefix = f".writing-{digest([user.dag_id, user.run_id])}-"
    claim = file.parent / f"{prefix}{digest(_writer(user))}"
    claim.write_bytes(b"", durable=False)
    try:
        for other in file.parent.children():
            if other.name.startswith(prefix) and other.name != claim.name:
                raise ConfigurationError(
                    f"Another task of this DAG run is writing {file}, so the rows of one would be lost. "
                    f"{_OWN_DESTINATION} If that task was killed and is not wanted, delete {other}."
                )
        yield
    finally:
        claim.remove()


def _writer(user: Usage) -> dict[str, Any] | None:
    """None outside a DAG run."""
    names = ("dag_id", "run_id", "task_id", "map_index")
    return {name: getattr(user, name) for name in names} if user.run_id else None


def _read_mark(file: Location) -> bytes | None:
    with file.open() as stream:
        try:
            return (pq.read_metadata(stream).metadata or {}).get(_MARK)
        except pa.ArrowInvalid:
            return None
