"""What needs a running Spark. It is one module so that it shares one JVM."""

import json
import threading
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from airflow_torch import SparkTorchHook, open_dataset
from airflow_torch.errors import AirflowTorchError, DamagedDataError, DataError, UserCodeError
from airflow_torch.prepare.file_access import has_remote_rows
from airflow_torch.spark.parallel_map import map_on_spark
from airflow_torch.spark.repartition.task import PartitionWriter
from tests.support.spark import repartition, spark  # noqa: F401

pytestmark = pytest.mark.usefixtures("spark")

ROWS = 30_000


def stored(folder, table, name="source.parquet"):
    pq.write_table(pa.table(table), folder / name)
    return folder / name


def column(result, name, split="train"):
    return open_dataset(result).to_arrow(split)[name].to_pylist()


def shard_sizes(result, split="train"):
    return [Path(file).stat().st_size for file in open_dataset(result).files(split)]


def sorted_by_label():
    return {"label": np.arange(ROWS) * 4 // ROWS, "key": np.arange(ROWS), "x": np.arange(ROWS) / 7}


def hot_key():
    ids = np.arange(ROWS)
    return {"label": ids * 4 // ROWS, "key": np.where(ids < 0.9 * ROWS, -1, ids), "x": ids / 7}


def ten_distinct_rows():
    return {"label": np.arange(ROWS) * 10 // ROWS}


@pytest.mark.parametrize(
    ("make", "target", "arguments"),
    [
        (sorted_by_label, 50_000, {}),
        (hot_key, 50_000, {"key": "key"}),
        (ten_distinct_rows, 3_000, {"refine": lambda rows: rows}),
    ],
)
def test_awkward_tables_come_out_mixed_and_evenly_sharded(tmp_path, make, target, arguments):
    table = make()
    result = repartition(tmp_path / "w", source=stored(tmp_path, table), shard_size=target, **arguments)

    labels = np.array(column(result, "label"))
    assert sorted(labels) == sorted(table["label"])
    for label in set(labels):
        seen = np.concatenate([[0], np.cumsum(labels == label)])
        assert np.abs((seen[2000:] - seen[:-2000]) / 2000 - (labels == label).mean()).max() < 0.05
    sizes = shard_sizes(result)
    assert len(sizes) > 2
    assert max(sizes) <= 2 * target
    assert np.median(sizes) > target / 2


def test_a_key_has_one_split_and_keeps_it_as_the_table_grows(tmp_path):
    def keys_by_split(keys):
        source = stored(tmp_path, {"key": keys})
        result = repartition(tmp_path / "w", source=source, key="key", splits={"train": 0.8, "valid": "0.2"})
        assert sum(result["rows"].values()) == len(keys)
        return set(column(result, "key")), set(column(result, "key", "valid"))

    keys = hot_key()["key"]
    train, valid = keys_by_split(keys.astype("int32"))
    assert not train & valid
    assert len(valid) / len(train | valid) == pytest.approx(0.2, abs=0.03)

    later_train, later_valid = keys_by_split(np.concatenate([np.arange(5000), keys]))
    assert train < later_train
    assert valid < later_valid
    assert keys_by_split(keys.astype("float64")) == (train, valid)  # as pandas writes ids once one is null


def test_the_seed_alone_decides_split_and_order(tmp_path):
    source = stored(tmp_path, {"id": np.arange(3000)})

    def ids(**arguments):
        splits = {"train": 0.5, "valid": 0.5}
        return column(repartition(tmp_path / "w", source=source, splits=splits, **arguments), "id")

    first = ids(seed=1)
    assert ids(seed="1", shard_size="2KB") == first
    assert set(ids(seed=2)) != set(first)


def test_without_shuffle_rows_keep_the_order_of_the_list(tmp_path):
    # Spark would start with the largest file, and a listing with the first name.
    parts = {"z+1.parquet": range(10), "a b%20.parquet": range(10, 5000), "m[1].parquet": range(5000, 5300)}
    files = [stored(tmp_path, {"id": list(ids)}, name) for name, ids in parts.items()]

    result = repartition(
        tmp_path / "w", source=files, shuffle=False, num_shards=3, refine=lambda rows: rows.where("id != 7")
    )

    assert column(result, "id") == [number for number in range(5300) if number != 7]
    assert len(shard_sizes(result)) == 3


def test_a_row_goes_to_the_first_predicate_that_holds(tmp_path):
    source = stored(tmp_path, {"id": [*range(100), None], "a.b `c`": [[{"x": 1}]] * 101})
    result = repartition(tmp_path / "w", source=source, splits={"valid": "id < 10", "train": "id < 90"})

    assert sorted(column(result, "id", "valid")) == list(range(10))
    assert sorted(column(result, "id")) == list(range(10, 90))
    assert column(result, "a.b `c`") == [[{"x": 1}]] * 80
    assert open_dataset(result).manifest.details["unmatched_rows"] == 11


def test_predicates_that_part_a_key_are_refused(tmp_path):
    source = stored(tmp_path, {"user": [1, 1, 2], "day": [1, 2, 2]})
    with pytest.raises(DataError, match=r"\{'user': 1\} is in 'train' and 'valid'"):
        repartition(
            tmp_path / "w", source=source, key="user", splits={"train": "day = 1", "valid": "day = 2"}
        )


def test_a_task_that_fails_after_writing_a_shard_leaves_exact_rows(tmp_path):
    marker = tmp_path / "failed"
    write = PartitionWriter.write

    def fail_once(writer, batches):
        yield from write(writer, batches)
        if not marker.exists():
            marker.touch()
            raise OSError("lost the disk")

    def flaky(writer):
        return lambda batches: fail_once(writer, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PartitionWriter, "write", property(flaky))
        result = repartition(tmp_path / "w", source=stored(tmp_path, {"id": range(1000)}), num_shards=4)

    assert marker.exists()
    assert sorted(column(result, "id")) == list(range(1000))
    assert len(list(Path(result["uri"], "train").iterdir())) == 4


def test_a_source_without_rows_is_an_error_and_leaves_no_files(tmp_path):
    source = stored(tmp_path, {"id": pa.array([], pa.int64())})
    with pytest.raises(DataError, match="The source is empty: it has no rows"):
        repartition(tmp_path / "w", source=source)
    assert not [path for path in (tmp_path / "w").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("splits", "cause"),
    [
        ({"train": "id >= 0", "valid": "id < 0"}, "no row matches 'id < 0'"),
        ({"train": 0.999999, "valid": 0.000001}, "no row fell into its fraction"),
    ],
)
def test_an_empty_split_is_named(tmp_path, splits, cause):
    with pytest.raises(DataError, match=f"The split 'valid' is empty: {cause}.*'train': 5"):
        repartition(tmp_path / "w", source=stored(tmp_path, {"id": range(5)}), splits=splits)


def test_a_mistake_in_refine_shows_its_line_and_no_java(tmp_path):
    def misspelt(rows):
        return rows.select("idd")

    with pytest.raises(UserCodeError, match=r"(?s)`idd`.*rows.select\(\"idd\"\)") as raised:
        repartition(tmp_path / "w", source=stored(tmp_path, {"id": [1]}), refine=misspelt)
    assert "org.apache" not in str(raised.value)
    with pytest.raises(UserCodeError, match="Did you mean 'id'"):
        repartition(tmp_path / "w", source=tmp_path / "source.parquet", refine=lambda rows: rows.idd)


def test_a_change_is_built_and_no_change_is_reused(tmp_path):
    source = stored(tmp_path, {"id": [1, 2]})

    def run():
        result = repartition(tmp_path / "w", source=source)
        return result["reused"], sorted(column(result, "id"))

    assert [run(), run()] == [(False, [1, 2]), (True, [1, 2])]
    size = source.stat().st_size
    assert stored(tmp_path, {"id": [1, 3]}).stat().st_size == size
    assert run() == (False, [1, 3])


def written(folder, files):
    for name, text in files.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_text(text)
    return folder / "in"


def rows_of(folder, split="train", **arguments):
    return open_dataset(repartition(folder / "w", shuffle=False, **arguments)).to_arrow(split).to_pylist()


def test_csv_files_are_joined_by_column_name_and_none_is_skipped(tmp_path):
    files = {"_x.csv": 'a,b\n1,"say ""hi"", \\"\n', "y.csv": "b,a\n007,2.5\n", "_SUCCESS": "{}"}
    assert rows_of(tmp_path, source=written(tmp_path, files)) == [
        {"a": 1.0, "b": 'say "hi", \\'},
        {"a": 2.5, "b": "007"},
    ]


def test_source_schema_goes_by_the_header_and_keeps_hive_partitions(tmp_path):
    source = written(tmp_path, {"day=1/x.csv": "a,b\n1,02\n", "day=2/x.csv": "b,a\n04,3\n"})
    assert rows_of(tmp_path, source=source, source_schema="a INT, b STRING") == [
        {"a": 1, "b": "02", "day": 1},
        {"a": 3, "b": "04", "day": 2},
    ]


@pytest.mark.parametrize(
    ("name", "text", "shown"),
    [("x.csv", "a,b\n1,2\n3,4,5\n", "3,4,5"), ("x.json", '{"a": 1}\n{"a": \n', "Malformed")],
)
def test_a_bad_row_fails_even_if_refine_drops_its_odd_part(tmp_path, name, text, shown):
    with pytest.raises(DataError, match=shown):
        rows_of(tmp_path, source=written(tmp_path, {name: text}), refine=lambda rows: rows.select("a"))


def test_splits_by_source_from_json_and_orc(tmp_path):
    folder = written(tmp_path, {"lines.jsonl": '{"a": 1}\n{"a": 2}\n', "array.json": '[\n {"a": 3}\n]'})
    pyarrow.orc.write_table(pa.table({"a": [4]}), folder / "x.orc")
    source = {"train": folder / "*.jsonl", "valid": folder / "array.json", "test": folder / "x.orc"}

    result = repartition(tmp_path / "w", source=source)

    assert [sorted(column(result, "a", split)) for split in source] == [[1, 2], [3], [4]]


def test_tables_and_queries(tmp_path, spark):  # noqa: F811
    spark.sql("SELECT id, map('k', id) AS m FROM range(3)").createOrReplaceTempView("things")
    first = repartition(tmp_path, table="things")
    assert sorted(column(first, "m")) == [[("k", n)] for n in range(3)]
    for result in (first, repartition(tmp_path, source=first)):
        assert has_remote_rows(open_dataset(result))
    assert not has_remote_rows(open_dataset(repartition(tmp_path, source=stored(tmp_path, {"id": [1]}))))
    assert rows_of(tmp_path, sql="SELECT id FROM things ORDER BY id DESC") == [{"id": n} for n in (2, 1, 0)]


def test_map_on_spark_keeps_the_order_and_gives_each_item_a_task(spark, tmp_path):  # noqa: F811
    (tmp_path / "shipped_rules.py").write_text("FACTOR = 10")

    def work(item):
        import shipped_rules
        from pyspark import TaskContext

        return item * shipped_rules.FACTOR, TaskContext.get().partitionId()

    assert map_on_spark(spark, work, [3, 1, 2], code=tmp_path) == [(30, 0), (10, 1), (20, 2)]


def test_an_error_from_a_task_keeps_its_type_and_message(spark):  # noqa: F811
    def work(item):
        raise DamagedDataError(f"Shard {item} is damaged.\nRestore it.")

    with pytest.raises(DamagedDataError, match=r"\AShard é is damaged.\nRestore it.\Z"):
        map_on_spark(spark, work, ["é"], code=None)


def test_cancel_ends_the_jobs_and_leaves_a_borrowed_session_as_it_was(spark):  # noqa: F811
    hook = SparkTorchHook(spark_conf={"spark.sql.shuffle.partitions": 7})
    threading.Timer(1, hook.cancel).start()
    with pytest.raises(AirflowTorchError, match="cancelled"), hook.session() as session:
        session.range(10**15).selectExpr("max(hash(id))").collect()

    assert spark.range(3).count() == 3
    assert spark.conf.get("spark.sql.shuffle.partitions") == "200"


def test_the_unnamed_index_column_of_a_pandas_csv_is_read(tmp_path):
    assert rows_of(tmp_path, source=written(tmp_path, {"x.csv": ",a\n0,5\n"})) == [{"_c0": 0, "a": 5}]


def test_csv_dialects_and_bad_rows_reach_the_manifest(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("airflow_torch.spark.sources.task_frames.SMALL_BYTES", 0)  # scan in Spark's tasks
    files = {
        "zip=00123/A.CSV": "Sales\n\nid;a.b;at\n1;1.234,5;31.01.2024 10:00\n2;oops\n",
        "zip=7/noextension": f"AT,ID,a.b\nNA,{2**63},2\n",
    }
    source = written(tmp_path, files)
    with caplog.at_level("INFO"):
        result = repartition(tmp_path / "w", source=source, shuffle=False, max_bad_rows="1")

    dataset = open_dataset(result)
    assert dataset.to_arrow().to_pylist() == [
        {"id": 1, "a.b": 1234.5, "at": datetime(2024, 1, 31, 10), "zip": "00123"},
        {"id": 2**63, "a.b": 2.0, "at": None, "zip": "7"},
    ]
    details = dataset.manifest.details
    assert [one["sep"] for one in details["csv"]["dialects"]] == [";", ","]
    assert details["left_out"] == {"title": 1, "bad": 1}
    assert details["notes"] == [f"Left out (title): line 1 of {source}/zip=00123/A.CSV, starting 'Sales'."]
    (kept,) = json.loads(Path(result["uri"], "bad_rows.json").read_text())["rows"]
    assert (details["bad_rows"], kept["line"], kept["content"]) == (1, 5, "2;oops")
    assert "decimal comma" in caplog.text
    assert "1 bad rows" in caplog.text


def test_partition_values_keep_their_zeros_in_sparks_own_readers(tmp_path):
    source = written(tmp_path, {"zip=00123/n=1/x.csv": "a\n-\n"})
    (source / "zip=7/n=2").mkdir(parents=True)
    stored(source, {"a": [0.5]}, "zip=7/n=2/x.parquet")
    (row,) = rows_of(tmp_path, source=source / "*/*/*.csv", options={"nanValue": "-", "inferSchema": "true"})
    assert np.isnan(row["a"])
    (source / "zip=00123/n=1/x.csv").unlink()
    stored(source, {"a": [1.5]}, "zip=00123/n=1/x.parquet")
    assert rows_of(tmp_path, source=source) == [
        {"a": 1.5, "zip": "00123", "n": 1},
        {"a": 0.5, "zip": "7", "n": 2},
    ]
