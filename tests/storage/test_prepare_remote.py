"""Prepare, with its workspace or its rows' files on S3."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch import open_dataset
from airflow_torch.errors import DataError
from airflow_torch.features import Column
from tests.support.prepare import run_prepare, stored


@pytest.fixture
def prepare(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_STORE", s3.connection)
    arguments = {"features": {"x": Column("x")}, "storage_conn_id": "store"}
    return lambda workspace, **more: run_prepare(workspace, tmp_path / "in.parquet", **arguments, **more)


def test_files_come_with_the_tasks_credentials_and_changes_are_seen(bucket, tmp_path, prepare):
    files = [bucket / name for name in ("a/one [1].png", "a/empty", "b/two")]
    for file, content in zip(files, (b"\1", b"", b"\2\2"), strict=True):
        file.write_bytes(content)
    pq.write_table(pa.table({"x": [file.uri for file in files]}), tmp_path / "in.parquet")
    assert stored(prepare(tmp_path / "w", prefetch_files="x")) == {"x": [[1], [], [2, 2]]}
    assert prepare(tmp_path / "w", prefetch_files="x")["reused"]
    files[0].write_bytes(b"\3")
    assert stored(prepare(tmp_path / "w", prefetch_files="x"))["x"][0] == [3]
    files[1].remove()
    with pytest.raises(DataError, match="a/empty, which is missing"):
        prepare(tmp_path / "w", prefetch_files="x")


@pytest.mark.parametrize("is_random", [False, True])
def test_a_remote_workspace_is_compressed_where_that_pays(bucket, tmp_path, prepare, is_random):
    values = np.random.default_rng(0).random(50_000) * is_random
    pq.write_table(pa.table({"x": values}), tmp_path / "in.parquet")
    dataset = open_dataset(prepare(bucket.uri), bucket.options)
    assert (dataset.shards("train")[0].size > values.nbytes) == is_random
    assert dataset.to_arrow()["x"].to_numpy().tobytes() == values.tobytes()
