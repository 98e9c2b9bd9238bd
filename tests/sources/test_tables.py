"""A table is what its log says, and not its folder. These need no Spark."""

import json
import shutil
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException
from deltalake import Field, Schema, WriterProperties, convert_to_deltalake
from hypothesis import given
from hypothesis import strategies as st
from pyiceberg.manifest import DataFileContent

from airflow_torch import features, open_dataset
from airflow_torch.datasets.schema_alignment import deletion_bitmap, live_mask
from airflow_torch.errors import ConfigurationError, DataError, UserCodeError
from airflow_torch.sources.open_dataset import open_location
from airflow_torch.storage.location import Location
from airflow_torch.training import Loader
from tests.support.prepare import run_prepare
from tests.support.tables import DAYS, Delta, Iceberg, by_id, rows
from tests.support.training import Task


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    return Delta.with_history(Location.parse(tmp_path_factory.mktemp("delta") / "my table"))


@pytest.fixture(scope="module")
def iceberg(tmp_path_factory):
    folder = tmp_path_factory.mktemp("iceberg")
    return Iceberg(folder, f"file://{folder}").with_history()


def read(source, **options):
    return by_id(
        open_location(Location.parse(source), {k.lower(): str(v) for k, v in options.items()}).to_arrow()
    )


def ids(source):
    return [
        number for batch in Loader(source, batch_size=4, columns=["id"]) for number in batch["id"].tolist()
    ]


def test_a_deleted_row_is_gone_and_no_other_comes_twice(tmp_path):
    table = Delta(Location.parse(tmp_path))
    table.write(pa.table({"id": [1, 2, 3]}))
    table.table().delete("id = 2")
    assert sorted(ids(tmp_path)) == [1, 3]


def test_delta_equals_its_librarys_reading_at_every_version(delta):
    assert [len(delta.read(version)) for version in range(6)] == [30, 60, 59, 59, 59, 56]
    assert read(delta.root.uri) == delta.read()
    for version in range(5):
        assert read(delta.root.uri, versionAsOf=version) == delta.read(version)
    assert sorted(ids(delta.root.uri)) == [row["id"] for row in delta.read()]


def test_iceberg_equals_its_librarys_reading_at_every_snapshot(iceberg):
    file, expected = iceberg.table.metadata_location, iceberg.read()
    assert len(expected) == 27
    assert read(file) == expected
    assert sorted(ids(file)) == [row["id"] for row in expected]
    for one in iceberg.table.snapshots():
        assert read(file, **{"snapshot-id": one.snapshot_id}) == iceberg.read(snapshot_id=one.snapshot_id)
    first = iceberg.table.snapshots()[0]
    time = datetime.fromtimestamp(first.timestamp_ms / 1000 + 1e-4, UTC)
    for options in ({"tag": "first"}, {"versionAsOf": "first"}, {"timestampAsOf": time}):
        assert read(file, **options) == by_id(rows(range(30)))


def test_deleted_rows_in_several_row_groups(tmp_path):
    table, gone = Delta(Location.parse(tmp_path)), [0, 9, *range(10, 20), 33]
    settings = {"configuration": {"delta.columnMapping.mode": "id"}}
    table.write(
        pa.table({"id": range(50)}), writer_properties=WriterProperties(max_row_group_size=10), **settings
    )
    table.delete_in_place(gone)

    [reader] = open_dataset(tmp_path).readers("train")
    streamed = [row["id"] for block in range(5) for part in reader.stream(block) for row in part.to_pylist()]

    assert streamed == sorted(ids(tmp_path)) == [number for number in range(50) if number not in gone]


@pytest.mark.parametrize("is_converted", [True, False])
def test_a_deletion_vector_finds_its_own_file_alone(tmp_path, is_converted):
    table = Delta(Location.parse(tmp_path))
    if is_converted:  # so that all files have one name
        rows = pa.table({"id": range(9), "day": ["a", "b", "c"] * 3})
        pq.write_to_dataset(rows, tmp_path, ["day"], basename_template="part-{i}.parquet")
        convert_to_deltalake(
            tmp_path, partition_by=Schema([Field("day", "string")]), partition_strategy="hive"
        )
    else:
        table.write(pa.table({"id": range(9), "day": ["a b", "c%", "10:30"] * 3}), partition_by=["day"])
    table.delete_in_place([1], features=["deletionVectors"])

    assert len(table.read()) == 8
    assert read(tmp_path) == table.read()


def test_a_tables_raw_files_are_handed_to_no_script(tmp_path, delta):
    task = Task(tmp_path, "import sys, pandas; pandas.read_parquet(sys.argv[1])", dataset=delta.root.uri)
    with pytest.raises(AirflowFailException, match=r"deleted rows\. Pass stage=True"):
        task.run(args=["${AIRFLOW_TORCH_DATASET}"])
    with pytest.raises(ConfigurationError, match="may hold deleted rows"):
        open_dataset(delta.root.uri).files()


def test_a_partition_that_older_files_lack_cannot_choose_them(tmp_path):
    iceberg = Iceberg(tmp_path, f"file://{tmp_path}")
    iceberg.table.append(rows(range(3)))
    iceberg.table.update_spec().add_identity("id").commit()
    iceberg.table.append(rows(range(3)))
    root, table_version = (
        iceberg.table.location(),
        {"metadata": Location.parse(iceberg.table.metadata_location).uri},
    )

    assert open_location(Location.parse(f"{root}/day=2026-01-01"), table_version).rows == {"train": 2}
    with pytest.raises(ConfigurationError, match=r"Not every file .* is partitioned by 'id'"):
        open_location(Location.parse(f"{root}/data/day=*/id=1"), table_version)


def test_sidecar_files_make_no_table_and_no_rows(tmp_path):
    for name in ("metadata/a.metadata.json", "data/_schema.json", "data/_manifest.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    pq.write_table(pa.table({"id": [1]}), tmp_path / "data/a.parquet")
    assert ids(tmp_path / "data") == [1]


@given(st.sets(st.integers(0, 40)), st.integers(0, 50), st.integers(0, 30))
def test_any_range_of_a_files_deleted_rows(gone, first, count):
    mask = live_mask(deletion_bitmap(np.array(list(gone), int)), first, count)
    assert mask.tolist() == [row not in gone for row in range(first, first + count)]


@pytest.mark.parametrize(
    ("part", "days"), [("date=*", DAYS), ("date=2026-01-02", DAYS[1:2]), ("*/*.parquet", DAYS)]
)
def test_a_glob_or_folder_in_a_delta_table_gives_live_rows(delta, part, days):
    assert read(f"{delta.root}/{part}") == [row for row in delta.read() if row["date"] in days]


def test_a_glob_over_several_tables_is_refused(delta):
    for source in (delta.root.parent, f"{delta.root.parent}/*/*/*.parquet"):
        with pytest.raises(ConfigurationError, match=r"reaches into the Delta table .*my table"):
            open_dataset(str(source))


def test_an_iceberg_folder_needs_its_catalog_unless_it_has_a_version_hint(iceberg):
    root = Location.parse(iceberg.table.location())
    for source in (root, root / "data", root / "data/day=*"):
        with pytest.raises(ConfigurationError, match="only its catalog knows"):
            open_dataset(source.uri)
    shutil.copy(Location.parse(iceberg.table.metadata_location).uri, f"{root}/metadata/v7.metadata.json")
    (root / "metadata/version-hint.text").write_bytes(b"7")

    assert read(f"{root}/data/day=2026-01-02") == iceberg.read(row_filter="day = '2026-01-02'")


def test_what_cannot_be_read_is_refused_by_name(tmp_path):
    iceberg = Iceberg(tmp_path, f"file://{tmp_path}")
    iceberg.table.append(rows(range(3)))
    iceberg.delete_in_place([0], DataFileContent.EQUALITY_DELETES)
    (tmp_path / "hudi/.hoodie").mkdir(parents=True)
    pq.write_table(rows([1]), tmp_path / "hudi/a.parquet")

    with pytest.raises(ConfigurationError, match=r"equality deletes.*Spark's catalog"):
        open_dataset(iceberg.table.metadata_location)
    with pytest.raises(ConfigurationError, match=r"Hudi table.*Spark's catalog"):
        open_dataset(tmp_path / "hudi/*.parquet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timestampAsOf": "2001-01-01"}, "no version as old as"),
        ({"timestampAsOf": "yesterday"}, "must be like"),
        ({"versionAsOf": 99}, "as of 99"),
        ({"versionAsOff": 1}, "no option.*versionAsOf"),
    ],
)
def test_a_snapshot_that_is_not_there(delta, options, message):
    with pytest.raises((ConfigurationError, DataError), match=message):
        read(delta.root.uri, **options)


def test_a_streaming_sink_is_read_by_its_log(tmp_path):
    (log := tmp_path / "_spark_metadata").mkdir()
    for name, numbers in {"0": [0], "1.compact": [0, 1], "2": [2], ".3.tmp": [3]}.items():
        entries = [json.dumps({"path": f"hdfs://then/day=1/part%20{number}.parquet"}) for number in numbers]
        (log / name).write_text("\n".join(["v1", *entries]))
    (tmp_path / "day=1").mkdir()
    for number in range(4):
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"day=1/part {number}.parquet")

    assert sorted(ids(tmp_path)) == sorted(ids(tmp_path / "day=*")) == [0, 1, 2]
    (tmp_path / "day=1/part 1.parquet").unlink()
    with pytest.raises(DataError, match=r"part 1\.parquet, which is gone"):
        open_dataset(tmp_path)


def test_prepare_takes_a_catalogs_table_and_keeps_its_snapshot(tmp_path, iceberg, monkeypatch):
    monkeypatch.setenv(
        "AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "iceberg", "extra": {"uri": iceberg.uri}})
    )

    def prepare():
        return run_prepare(tmp_path, "iceberg://lake/city.trips", features={"id": features.Column("id")})

    dataset = open_dataset(prepare())

    assert sorted(dataset.to_arrow()["id"].to_pylist()) == [row["id"] for row in iceberg.read()]
    assert (
        dataset.manifest.details["tables"][0]["snapshot_id"] == iceberg.table.current_snapshot().snapshot_id
    )
    assert prepare()["reused"]


COUNTS_ROWS = """
    import os, pathlib, sys
    from deltalake import DeltaTable
    from airflow_torch import open_dataset

    table = os.environ["AIRFLOW_TORCH_DATASET"]
    DeltaTable(table).delete(f"id = {DeltaTable(table).version()}")
    pathlib.Path("saved").touch()
    raise ValueError(f"saw {open_dataset(table).rows['train']} rows")
"""


def test_a_training_and_its_retry_keep_one_snapshot(tmp_path):
    Delta(Location.parse(tmp_path / "table")).write(pa.table({"id": range(10)}))
    task = Task(tmp_path / "dags", COUNTS_ROWS, dataset=str(tmp_path / "table"))

    for next_try, count in ((task.retry, 10), (task.retry, 10), (task.clear, 8)):
        with pytest.raises(UserCodeError, match=f"saw {count} rows"):
            next_try()
