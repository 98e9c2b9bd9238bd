"""Repartition gives the rows that the loader gives, from tables and from Parquet of any writer."""

import json
import shutil
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException
from pyspark.sql import functions as F

from airflow_torch import open_dataset
from airflow_torch.errors import DataError
from airflow_torch.sources.partitions import partition_types
from airflow_torch.storage.location import Location
from tests.support.spark import repartition, spark  # noqa: F401
from tests.support.stores import minio
from tests.support.tables import DAYS, Delta, Iceberg, by_id

pytestmark = pytest.mark.usefixtures("spark")


def rows_of(result):
    return by_id(open_dataset(result).to_arrow())


def write(folder, files, **settings):
    for name, columns in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / name, **settings)
    return folder


def test_a_delta_table_is_reused_until_its_next_commit(tmp_path):
    delta = Delta.with_history(Location.parse(tmp_path / "table"))

    def run(**arguments):
        return repartition(tmp_path / "w", source=delta.root.uri, **arguments)

    assert rows_of(result := run()) == delta.read()
    assert open_dataset(result).manifest.details["tables"] == [
        {"format": "delta", "table": delta.root.uri, "version": 5}
    ]
    (delta.root / "uncommitted.parquet").write_bytes(b"PAR1")
    assert run()["reused"]
    delta.delete_in_place([1])
    assert not run(format="delta")["reused"]
    assert rows_of(run(options={"versionAsOf": 1})) == delta.read(1)


def test_a_filter_on_partitions_opens_no_other_file(tmp_path, monkeypatch):
    iceberg = Iceberg(tmp_path, f"file://{tmp_path}/lake").with_history()
    monkeypatch.setenv(
        "AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "iceberg", "extra": {"uri": iceberg.uri}})
    )
    expected = [row for row in iceberg.read() if row["day"] != DAYS[1] and row["id"] != 5]
    shutil.rmtree(next(tmp_path.rglob(f"day={DAYS[1]}")))

    def refine(rows):
        return rows.where("day < '2026-01-02'").union(rows.where("dayofmonth(day) = 3 AND id != 5"))

    assert (
        rows_of(repartition(tmp_path / "w", source_conn_id="lake", table="city.trips", refine=refine))
        == expected
    )


def test_a_large_file_keeps_its_order_where_partitions_are_filtered(tmp_path):
    numbers = range(300_000)
    source = write(tmp_path / "in", {f"day={day}/10:00.parquet": {"id": numbers} for day in (1, 2, 3)})
    result = repartition(
        tmp_path / "w", source=source, refine=lambda rows: rows.where("day > 1"), shuffle=False
    )
    assert open_dataset(result).to_arrow().to_pydict() == {
        "id": [*numbers] * 2,
        "day": [2] * 300_000 + [3] * 300_000,
    }


@pytest.mark.slow
def test_both_tables_on_s3(tmp_path, monkeypatch):
    with minio(tmp_path) as store:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", store.connection)
        root, options = Location.parse(store.uri, store.options), store.options
        delta = Delta.with_history(root / "delta")
        access = {"s3.endpoint": options["endpoint_url"], "s3.region": "us-east-1"}
        access |= {"s3.access-key-id": options["key"], "s3.secret-access-key": options["secret"]}
        iceberg = Iceberg(tmp_path, f"{root}/iceberg", **access).with_history()
        monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "iceberg", "host": iceberg.uri}))

        for uri, table in ((delta.root.uri, delta), (iceberg.table.metadata_location, iceberg)):
            assert by_id(open_dataset(uri, options).to_arrow()) == table.read()
        for source, table in ((f"{delta.root}/date=*", delta), ("iceberg://lake/city.trips", iceberg)):
            assert (
                rows_of(repartition(tmp_path / "w", source=source, storage_conn_id="store")) == table.read()
            )


def test_a_sink_that_spark_wrote(tmp_path, spark):  # noqa: F811
    sink = tmp_path / "sink"
    stream = spark.readStream.schema("id long").parquet(
        str(write(tmp_path / "in", {"a": {"id": range(100)}}))
    )
    query = stream.writeStream.trigger(availableNow=True).option(
        "checkpointLocation", str(tmp_path / "state")
    )
    query.start(str(sink)).awaitTermination()
    shutil.copy(next(sink.glob("part-*")), sink / "part-uncommitted.parquet")

    assert repartition(tmp_path / "w", source=sink)["rows"] == open_dataset(sink).rows == {"train": 100}


def test_columns_that_drift_and_names_with_a_colon(tmp_path):
    first = {"id": pa.array([1], pa.int32()), "x": [1], "note": ["a"], "tag": ["t"], "at": [{"km": 1}]}
    second = {
        "id": [2**40],
        "x": [0.5],
        "note": [None],
        "Tag": pa.array([None], "double"),
        "at": [{"km": 0.5}],
    }
    source = write(
        tmp_path / "in", {"v=1.10/a.parquet": first, "v=1.1/part 2026-01-01T00:00:00.parquet": second}
    )

    expected = [
        {"id": 1, "x": 1.0, "note": "a", "tag": "t", "at": {"km": 1.0}, "v": "1.10"},
        {"id": 2**40, "x": 0.5, "note": None, "tag": None, "at": {"km": 0.5}, "v": "1.1"},
    ]
    for dataset in (source, repartition(tmp_path / "w", source=source)):
        assert [{name.lower(): value for name, value in row.items()} for row in rows_of(dataset)] == expected


def test_a_drift_that_fits_no_type_names_both_files(tmp_path):
    source = write(tmp_path / "in", {"monday.parquet": {"x": [1]}, "tuesday.parquet": {"x": ["a"]}})
    with pytest.raises(DataError, match=r"tuesday\.parquet and .*monday\.parquet differ"):
        repartition(tmp_path / "w", source=source)


def test_types_codecs_and_encodings_that_sparks_reader_lacks(tmp_path):
    columns = {
        "id": [1],
        "clock": [time(10, 30)],
        "wait": [timedelta(seconds=90)],
        "nanos": pa.array([datetime(2026, 1, 1)], pa.timestamp("ns")),
        "half": pa.array([0.5], pa.float16()),
        "big": pa.array([2**64 - 1], pa.uint64()),
        "nothing": [None],
        "kind": pa.array(["a"]).dictionary_encode(),
        "pair": pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2)),
        "counts": pa.array([[("a", 1)]], pa.map_(pa.large_string(), pa.uint8())),
    }
    source = write(tmp_path / "in", {"a.parquet": columns}, compression="brotli")
    assert (
        rows_of(repartition(tmp_path / "w", source=source))
        == rows_of(source)
        == pa.table(columns).to_pylist()
    )


def test_a_decimal_that_is_stored_as_bytes_of_any_length(tmp_path):
    """Arrow writes no such file, so a column of bytes gets the annotation in its footer."""
    amounts = [number.to_bytes(2, "big", signed=True) for number in (150, -1)]
    file = (
        write(tmp_path / "in", {"a.parquet": {"id": [1, 2], "x": amounts}}, store_schema=False) / "a.parquet"
    )
    content = file.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    # In Thrift, after the name: converted_type DECIMAL, scale 2 and precision 4.
    footer = content[start:-8].replace(b"\x18\x01x\x00", b"\x18\x01x\x25\x0a\x15\x04\x15\x08\x00")
    file.write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")

    found = rows_of(repartition(tmp_path / "w", source=file))

    assert found == rows_of(file) == [{"id": 1, "x": Decimal("1.50")}, {"id": 2, "x": Decimal("-0.01")}]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", None, "-20"], pa.int32()),
        (["1", "3000000000"], pa.int64()),
        (["1.5", "2"], pa.float64()),
        (["2024-02-29"], pa.date32()),
        *(
            ([*texts], pa.string())
            for texts in (("1.10", "1.1"), ("1", "1.0"), ["2024-02-30"], ["01"], ["nan"], [None])
        ),
    ],
)
def test_a_partitions_type_keeps_its_values_apart(values, kind):
    assert partition_types({"v": value} for value in values) == {"v": kind}


def test_sparks_own_reader_types_partitions_as_the_loader_does(tmp_path):
    files = {
        f"v={v}/d={d}/on=2024-02-2{at}/a.parquet": {"id": [at]} for at, (v, d) in enumerate(_ODD_FOLDERS)
    }
    source = write(tmp_path / "in", files)
    expected = [
        {"id": at, "v": v, "d": d, "on": date(2024, 2, 20 + at)} for at, (v, d) in enumerate(_ODD_FOLDERS)
    ]
    assert rows_of(repartition(tmp_path / "w", source=source)) == rows_of(source) == expected


_ODD_FOLDERS = [("1.10", "2024-02-30"), ("1.1", "2024-02-01")]


@pytest.fixture
def one_of_each(tmp_path):
    source = write(tmp_path / "in", {"a b.parquet": {"id": [1]}, "10:30.parquet": {"id": [2]}})
    (source / "c d.jsonl").write_text('{"id": 3}\n')
    (source / "e.csv").write_text("id\n4\n")
    return source


def test_every_file_source_tells_its_rows_file(tmp_path, one_of_each):
    names = ["a b.parquet", "c d.jsonl", "10:30.parquet", "e.csv"]

    def refine(rows):
        return rows.withColumn("file", F.url_decode("_metadata.file_path"))

    result = repartition(
        tmp_path / "w", source=[one_of_each / name for name in names], refine=refine, shuffle=False
    )

    rows = open_dataset(result).to_arrow()
    assert rows.column_names == ["id", "file"]
    assert [Path(Location.parse(file).uri) for file in rows["file"].to_pylist()] == [
        one_of_each / one for one in names
    ]


def test_metadata_does_not_keep_duplicates_apart(tmp_path, one_of_each):
    def refine(rows):
        return rows.where("_metadata.file_size > 0").dropDuplicates()

    with pytest.raises(AirflowFailException, match=r"\.drop\('_metadata'\)"):
        repartition(tmp_path / "w", source=one_of_each / "c d.jsonl", refine=refine)


def test_input_file_name_works_or_is_refused(tmp_path, one_of_each):
    def run(name):
        return repartition(
            tmp_path / "w",
            source=one_of_each / name,
            refine=lambda rows: rows.select("id", F.input_file_name().alias("f")),
        )

    assert rows_of(run("a b.parquet"))[0]["f"].endswith("a%20b.parquet")
    with pytest.raises(AirflowFailException, match=r"input_file_name\(\).*_metadata.file_path"):
        run("c d.jsonl")


def test_a_workspace_inside_the_source_is_named(tmp_path):
    source = write(tmp_path / "in", {"a.parquet": {"id": [1]}})
    with pytest.raises(AirflowFailException, match=r"The workspace .*/in/w lies inside the source"):
        repartition(source / "w", source=source)
    assert repartition(source / "w", source=source / "*.parquet")["rows"] == {"train": 1}
