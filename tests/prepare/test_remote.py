"""Prepare, with its workspace or its rows' files on S3."""

import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset
from airflow_torch.errors import DataError
from airflow_torch.features import Column
from tests.support.prepare import run_prepare, stored


@pytest.fixture
def prepare(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_STORE", s3.connection)
    arguments = {"features": {"x": Column("x")}, "storage_conn_id": "store"}
    arguments["dataset"] = tmp_path / "in.parquet"
    return lambda workspace, **more: run_prepare(workspace, **arguments | more)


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


def test_a_remote_row_names_local_files_only_in_the_allowed_folders(bucket, tmp_path, prepare):
    def fetch(uri, **more):
        pq.write_table(pa.table({"x": [str(uri)]}), tmp_path / "in.parquet")
        (rows := bucket / "rows.parquet").upload(tmp_path / "in.parquet")
        return stored(prepare(tmp_path / "w", dataset=rows.uri, prefetch_files="x", **more))["x"]

    (photos := tmp_path / "photos").mkdir()
    (photo := photos / "one").write_bytes(b"\1")
    (private := tmp_path / "photos-private").write_bytes(b"\2")
    (photos / "link").symlink_to(private)
    (tmp_path / "mount").symlink_to(photos)
    with zipfile.ZipFile(tmp_path / "private.zip", "w") as archive:
        archive.writestr("one", b"\2")
    (remote := bucket / "one").write_bytes(b"\3")

    assert fetch(remote.uri) == [[3]]
    assert fetch(f"file://{photo}", prefetch_folders=[tmp_path / "mount"]) == [[1]]
    assert fetch(photo, prefetch_folders=str(photos)) == [[1]]
    with pytest.raises(AirflowFailException, match=r"'x' points to .*photos/one.*prefetch_folders"):
        fetch(photo)  # although the same rows have just been prepared
    spellings = ["{}", "file:{}", "FILE://{}", "local://{}", "simplecache::file://{}"]
    outside = [photos / "link", photos / ".." / private.name, f"zip://one::{tmp_path}/private.zip"]
    for uri in outside + [spelling.format(private) for spelling in spellings]:
        with pytest.raises(AirflowFailException, match="prefetch_folders"):
            fetch(uri, prefetch_folders=photos)
    with pytest.raises(AirflowFailException, match="must be an absolute path"):
        fetch(photo, prefetch_folders="photos")


@pytest.mark.parametrize("is_random", [False, True])
def test_a_remote_workspace_is_compressed_where_that_pays(bucket, tmp_path, prepare, is_random):
    values = np.random.default_rng(0).random(50_000) * is_random
    pq.write_table(pa.table({"x": values}), tmp_path / "in.parquet")
    dataset = open_dataset(prepare(bucket.uri), bucket.options)
    assert (dataset.shards("train")[0].size > values.nbytes) == is_random
    assert dataset.to_arrow()["x"].to_numpy().tobytes() == values.tobytes()
