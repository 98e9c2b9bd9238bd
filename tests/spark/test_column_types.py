"""Every type from Spark's own Parquet, through repartition and prepare to the loader, far from UTC."""

import time
from datetime import date
from math import nan

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowFailException
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import functions as F
from pyspark.sql import types as T

from airflow_torch import SparkTorchHook, open_dataset
from airflow_torch.datasets import limits
from airflow_torch.errors import DataError, UserCodeError
from airflow_torch.features import Categorical, Column, Numeric
from tests.support.columns import as_text, loaded
from tests.support.prepare import run_prepare
from tests.support.spark import repartition

ODD = "a.b \"c\" 'd' `e`, 名前"
# By name: the SQL for the rows with the ids 0 and 1, and their tensor.
COLUMNS = {
    "id": ("id", [0, 1]),
    "byte": ("tinyint(id - 128)", [-128, -127]),
    "short": ("smallint(id)", [0, 1]),
    "int": ("int(id)", [0, 1]),
    "long": (f"id + {2**53}", [2**53, 2**53 + 1]),
    "float": ("float(nullif(id, 1) + 0.5)", [0.5, nan]),
    "double": ("double(id) / 10", [0.0, 0.1]),
    "flag": ("id = 1", [False, True]),
    "price": ("cast(id + 99.7 AS decimal(10, 2))", [99.7, 100.7]),
    "whole": (f"cast(id + {2**53} AS decimal(38, 0))", [2**53, 2**53 + 1]),
    "date": ("date'1969-12-31' + int(id)", [-1, 0]),
    "instant": ("timestamp_seconds(id * 253402214400)", [0, 253_402_214_400_000_000]),
    "local": ("timestamp_ntz'1970-01-01 00:00:02'", [2_000_000] * 2),
    "span": ("INTERVAL 2 SECONDS", [2_000_000] * 2),
    ODD: ("id + 5", [5, 6]),
    "place.zip": ("id + 7", [7, 8]),
    "day": ("date'1970-01-03'", [2, 2]),
    "my part": ("int(id + 3)", [3, 4]),
}
NESTED = {
    "place": "if(id = 0, named_struct('zip', 1, 'geo lat', 0.5D, 'at', timestamp_seconds(1)), null)",
    "list": "if(id = 0, array(1, 2), null)",
    "grid": "array(array(id, 1, 2), array(3, 4, 5))",
    "text": "string(id)",
    "bytes": "binary(repeat('a', int(id) + 1))",
    "map": "map('k', array(timestamp_seconds(id)))",
}
TENSORS = {name: values for name, (_, values) in COLUMNS.items()} | {
    "place.geo lat": [0.5, nan],
    "list": [[1, 2], [0, 0]],
    "grid": [[[0, 1, 2], [3, 4, 5]], [[1, 1, 2], [3, 4, 5]]],
    "vector": [[1.0, 2.0, 3.0], [0.0, 0.0, 5.0]],
    "some vectors": [[1.0, 2.0, 3.0], [nan] * 3],
}
LENGTHS = {"list_lengths": [2, 0], "grid_lengths": [2, 2], "grid_lengths_2": [[3, 3]] * 2}


@pytest.fixture(scope="module", autouse=True)
def spark():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        with SparkTorchHook(spark_conf={"spark.master": "local[1]"}).session() as session:
            yield session
    time.tzset()


def write_source(spark, folder):
    dense, sparse = '{"type":1,"values":[1,2,3]}', '{"type":0,"size":3,"indices":[2],"values":[5]}'
    text = F.when(F.col("id") == 0, f'{{"v":{dense}}}').otherwise(f'{{"v":{sparse}}}')
    vector = F.from_json(text, T.StructType().add("v", VectorUDT()))["v"]
    sql = {name: sql for name, (sql, _) in COLUMNS.items()} | NESTED
    columns = [F.expr(value).alias(name) for name, value in sql.items()]
    columns += [vector.alias("vector"), F.when(F.col("id") == 0, vector).alias("some vectors")]
    spark.range(2, numPartitions=1).select(columns).write.partitionBy("day", "my part").parquet(str(folder))
    return folder


def test_every_type_arrives(spark, tmp_path):
    source = write_source(spark, tmp_path / "in")
    result = repartition(
        tmp_path / "w",
        source=source,
        spark_conf={"spark.sql.session.timeZone": "Asia/Kolkata"},
        refine=lambda rows: rows.withColumn("void", F.lit(None)),
        key=ODD,
        num_shards=1,
        seed=1,
    )
    rows = open_dataset(result).to_arrow()
    assert rows["id"].to_pylist() == [0, 1], "the seed is chosen to keep the order"
    assert rows.schema.field("instant").type == pa.timestamp("us", "UTC")
    assert (rows["day"].to_pylist(), rows["void"].null_count) == ([date(1970, 1, 3)] * 2, 2)

    features = {name: Column(name) for name in TENSORS}
    features |= {"x": Numeric(["vector", "instant"]), "c": Categorical("text"), "bytes": Column("bytes")}
    encoded = {
        "x": [[1.0, 1.0, -1.0, -1.0], [-1.0, -1.0, 1.0, 1.0]],
        "c": [[2], [3]],
        "bytes": [[97, 0], [97, 97]],
        "bytes_lengths": [1, 2],
    }
    for dataset in result, source:
        assert loaded(dataset, columns=list(TENSORS)) == as_text(TENSORS | LENGTHS)
        prepared = run_prepare(tmp_path / "w", dataset, features=features)
        assert loaded(prepared) == as_text(TENSORS | LENGTHS | encoded)


def test_parquet_types_that_spark_lacks(tmp_path):
    (source := tmp_path / "in" / "zip=00123").mkdir(parents=True)
    columns = {
        "half": np.array([0.5], "f2"),
        "u": np.array([2**64 - 1], "u8"),
        "t": np.array([2000], "M8[ns]"),
    }
    for name in "ab":
        pq.write_table(pa.table(columns), source / f"{name}.parquet")

    result = repartition(tmp_path / "w", source=source.parent, num_shards=1)

    features = {"half": Column("half"), "u": Column("u", dtype="uint64"), "t": Column("t")}
    prepared = run_prepare(tmp_path / "w", result, features=features)
    assert loaded(prepared) == as_text({"half": [0.5] * 2, "u": [2**64 - 1] * 2, "t": [2] * 2})
    assert open_dataset(result).to_arrow()["zip"].to_pylist() == ["00123"] * 2


def test_nanoseconds_are_not_cut_without_a_word(tmp_path):
    pq.write_table(pa.table({"t": np.array([2001], "M8[ns]")}), source := tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"Column 't' of .*a\.parquet .* BIGINT"):
        repartition(tmp_path / "w", source=source, num_shards=1)
    assert loaded(repartition(tmp_path / "w", source=source, source_schema="t BIGINT")) == {"t": "[2001]"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"key": "fair"}, AirflowFailException, "Did you mean 'fare'"),
        ({"splits": {"train": "fair > 0"}}, AirflowFailException, "split 'train'.*`fair`.*`fare`"),
        ({"refine": lambda rows: rows.where(rows.fair > 0)}, UserCodeError, "Did you mean 'fare'"),
        ({"refine": lambda rows: rows.where(rows["fair"] > 0)}, UserCodeError, "`fair`.*`fare`"),
        ({"sql": "SELECT array(INTERVAL 1 MONTH) AS term"}, AirflowFailException, "'term'.*interval month"),
        ({"sql": "SELECT make_interval(1, 2) AS term"}, AirflowFailException, "'term'.*interval"),
        ({"sql": "SELECT struct() AS hollow"}, AirflowFailException, "'hollow'.*struct<>"),
        ({"sql": f"SELECT {'array(' * 33}1{')' * 33} AS deep"}, DataError, "32 levels.*'deep'"),
        ({"sql": "SELECT 1, 2, 3, 4"}, DataError, "4 columns, and at most 3"),
    ],
)
def test_a_wrong_column_is_named_before_any_job(spark, tmp_path, monkeypatch, arguments, error, message):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 3)
    jobs = spark.sparkContext.statusTracker().getJobIdsForGroup
    before = set(jobs())
    with pytest.raises(error, match=message):
        repartition(tmp_path, **{"sql": "SELECT id AS fare FROM range(3)", **arguments})
    assert set(jobs()) == before
