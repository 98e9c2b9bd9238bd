"""Brings this package and the user's code to executors that have neither."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from pyspark import SparkFiles, cloudpickle
from pyspark.sql import SparkSession

from airflow_torch.packaging import bundle, pickling
from airflow_torch.spark.internals import is_connect
from airflow_torch.storage.hashing import checksum
from airflow_torch.storage.scratch import scratch_folder

_added: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ShippedCode:
    """A `code` folder as it travels inside a task."""

    folder: Path
    packed: bytes | None = field(repr=False)  # None where the executors are on this host

    def local_path(self) -> Path:
        """On an executor. Spark removes its working directory with the application."""
        if self.packed is None:
            return self.folder
        return bundle.unpack_once(self.packed, Path(SparkFiles.getRootDirectory())) / self.folder.name


def is_local_session(session: SparkSession) -> bool:
    return not is_connect(session) and str(session.sparkContext.master).partition("[")[0] == "local"


def ship_package(session: SparkSession) -> None:
    if not is_local_session(session) or session.conf.get("spark.pyspark.python", None):
        _add_to_path(session, bundle.pack_package())


def ship_code(session: SparkSession, code: Path | None) -> ShippedCode | None:
    if code is None:
        return None
    return ShippedCode(code, None if is_local_session(session) else bundle.pack_code(code))


@contextmanager
def ship_udfs_by_value(session: SparkSession, code: Path | None) -> Iterator[None]:
    """Spark sends a UDF of the DAG file by its name, which no executor can import. Here it goes by value."""
    with pickling.by_value(code, cloudpickle):
        if code:
            _add_to_path(session, bundle.pack_modules(code))
        yield


def _add_to_path(session: SparkSession, packed: bytes) -> None:
    # Spark refuses a name that it has seen with other content.
    name = f"airflow-torch-{checksum(packed)}.zip"
    added = _added.setdefault(session if is_connect(session) else session.sparkContext, set())
    if name in added:
        return
    if is_connect(session):
        with scratch_folder() as folder:
            (folder / name).write_bytes(packed)
            session.addArtifacts(str(folder / name), pyfile=True)
    else:
        # The driver serves the file for as long as it runs, and removes its root directory as it stops.
        file = Path(tempfile.mkdtemp(dir=SparkFiles.getRootDirectory()), name)
        file.write_bytes(packed)
        import_path = list(sys.path)
        try:
            session.sparkContext.addPyFile(str(file))
        finally:
            sys.path[:] = import_path  # reuse keys are made from the real files, not from the zip's
    added.add(name)
