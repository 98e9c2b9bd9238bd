"""A dataset that follows its source by parts has the rows of a fresh build."""

import random
import shutil
from collections import Counter
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import Window
from pyspark.sql import functions as F

from airflow_torch import RepartitionOperator, SparkTorchHook, open_dataset
from airflow_torch.errors import DataError
from airflow_torch.spark.repartition import job
from airflow_torch.spark.sources.dependencies import tag_as_source
from airflow_torch.spark.sources.row_by_row import hide_number, why_not_row_by_row
from airflow_torch.spark.sources.task_frames import NUMBER
from airflow_torch.storage.location import Location
from tests.cleanup.workspaces import Workspace
from tests.support import tables
from tests.support.spark import repartition, spark  # noqa: F401

pytestmark = pytest.mark.usefixtures("spark")

SPLITS = {"train": 0.7, "valid": 0.3}


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content) if isinstance(content, str) else pq.write_table(pa.table(content), file)


def ids(day, count=50):
    return {"id": range(1000 * day, 1000 * day + count)}


def rows_of(result):
    dataset = open_dataset(result)
    return {split: Counter(map(repr, dataset.to_arrow(split).to_pylist())) for split in result["rows"]}


def column(result, name="id", split="train"):
    return open_dataset(result).to_arrow(split)[name].to_pylist()


def without_spark(*arguments, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SparkTorchHook, "session", lambda *_, **__: pytest.fail("Spark was started"))
        return repartition(*arguments, **settings)


def awkward_rows(draw, count):
    """Of every type that is hashed without Spark, and some rows twice."""
    choices = {
        "Big": ([2**60 + 1, 2**60 + 2, -(2**63), 7], pa.int64()),
        "small": (range(100), pa.int8()),
        "x": ([0.0, -0.0, float("nan"), -float("nan"), 0.1], pa.float32()),
        "text": (["", "é", "long " * 20], pa.large_string()),
        "bytes": ([b"", b"\xff"], pa.binary()),
        "flag": ([True, False], pa.bool_()),
        "on": ([date(1969, 1, 1), date(2026, 1, 1)], pa.date32()),
        "at": ([datetime(2026, 1, 1, 3, tzinfo=UTC)], pa.timestamp("ms", "UTC")),
    }
    rows = pa.table(
        {name: pa.array(draw.choices([*some, None], k=count), kind) for name, (some, kind) in choices.items()}
    )
    return rows.take([*range(count), *[0] * 9])


def test_files_come_change_and_go_over_ten_runs_with_cleanups_between(tmp_path):
    draw, lake, workspace = random.Random(0), tmp_path / "lake", Workspace(tmp_path / "w", tmp_path)
    files, kept = {}, []
    for run in range(10):
        changed = {}
        for _ in range(3 if run == 0 else draw.randint(1, 3)):
            action = "add" if len(files) < 3 else draw.choice(["add", "replace", "remove"])
            new = lake / f"day={draw.randrange(3)}/{draw.random()} %+.parquet"
            file = new if action == "add" else draw.choice(sorted(files))
            if action == "remove":
                file.unlink()
                del files[file]
            else:
                put(file, rows := awkward_rows(draw, draw.randint(20, 60)))
                files[file] = changed[file] = len(rows)
        arguments = {"source": lake, "splits": SPLITS, "seed": -5}
        result = workspace.run(RepartitionOperator, "rows", run=f"run{run}", **arguments)

        assert result["rows_built"] == sum(rows for file, rows in changed.items() if file in files)
        kept = [*kept[-1:], (result, rows_of(repartition(tmp_path / f"fresh{run}", **arguments)))]
        workspace.age(days=2)
        workspace.clean(keep_last=2, grace_hours=0)
        assert all(rows_of(result) == wanted for result, wanted in kept)
    in_use = {part for result, _ in kept for part in open_dataset(result).manifest.parts}
    assert len(list((tmp_path / "w/datasets/parts").glob("*/*/"))) == len(in_use)


@pytest.mark.parametrize("key", [None, ["id", "day"]])
def test_a_window_moves_without_spark_and_opens_no_old_partition(tmp_path, key):
    for day in range(1, 5):
        for half in (0, 1):
            put(tmp_path / f"lake/day={day}/{half}.parquet", ids(2 * day + half))
    put(tmp_path / "lake/day=0/old.parquet", "no Parquet at all")
    arguments = {"source": tmp_path / "lake", "splits": SPLITS, "key": key}

    first = repartition(tmp_path / "w", window={"day": (1, 3)}, **arguments)
    moved = without_spark(tmp_path / "w", window={"day": ("2", "4")}, **arguments)

    assert (first["rows_built"], moved["rows_built"], moved["reused"]) == (300, 100, False)
    assert len(open_dataset(moved).manifest.parts) == 3
    assert rows_of(moved) == rows_of(repartition(tmp_path / "fresh", window={"day": (2, None)}, **arguments))
    assert {one for one in column(first, split="valid") if one >= 4000} < set(column(moved, split="valid"))
    assert without_spark(tmp_path / "w", window={"day": (2, 4)}, **arguments)["rows_built"] == 0


def test_a_row_keeps_its_split_through_compaction_and_wider_types(tmp_path, caplog):
    arguments, same = {"source": tmp_path / "lake", "splits": SPLITS}, [-1] * 1000
    put(tmp_path / "lake/a.parquet", {"id": pa.array([*range(100), *same], pa.int32())})
    put(tmp_path / "lake/b.parquet", {"id": pa.array(range(100, 200), pa.int32())})
    valid = Counter(column(repartition(tmp_path / "w", **arguments), split="valid"))
    assert valid[-1] == pytest.approx(300, abs=3)

    put(tmp_path / "lake/c.parquet", {"new": ["x"], "id": [0.5]})
    with caplog.at_level("INFO"):
        widened = repartition(tmp_path / "w", **arguments)
    assert widened["rows_built"] == 1201
    assert "Building in full, since the source's columns or their types have changed" in caplog.text
    shutil.rmtree(tmp_path / "lake")
    put(tmp_path / "lake/all.parquet", {"id": [*same, *range(200)][::-1]})
    for result in widened, repartition(tmp_path / "w", **arguments):
        assert Counter(one for one in column(result, split="valid") if one != 0.5) == valid


def test_a_refine_that_goes_row_by_row_gets_only_the_new_files(tmp_path):
    def refine(rows):
        named = rows.where("id % 10 > 0").withColumn("file", F.col("_metadata.file_name"))
        return named.select("file", F.explode(F.array(F.col("id") % 7, "id")).alias("n")).drop("file")

    arguments = {"source": tmp_path / "lake", "splits": SPLITS, "refine": refine}
    for day in range(4):
        put(tmp_path / f"lake/{day}.parquet", ids(day))
        if day in (1, 3):
            result = repartition(tmp_path / "w", reuse=True, **arguments)
            assert result["rows_built"] == 180
    assert rows_of(result) == rows_of(repartition(tmp_path / "fresh", **arguments))
    shutil.rmtree(f"{result['uri']}/valid")  # an object store has no links
    again = repartition(tmp_path / "w", source=f"{result['uri']}/valid")
    assert rows_of(again)["train"] == rows_of(result)["valid"]


@pytest.mark.parametrize(
    ("arguments", "why", "wanted"),
    [
        ({"refine": lambda rows: rows.distinct()}, "it has the step Deduplicate", [1, 2, 3]),
        ({"refine": lambda rows: rows.where(rows.id < rows.count())}, "a query of its own", [1, 2, 2, 3]),
        ({"num_shards": 1}, "num_shards", [1, 2, 2, 3]),
    ],
)
def test_what_cannot_be_known_is_built_in_full(tmp_path, caplog, arguments, why, wanted):
    for day, values in enumerate([[2, 1], [2, 3]]):
        put(tmp_path / f"lake/{day}.parquet", {"id": values})
        if day or "num_shards" not in arguments:
            with caplog.at_level("INFO"):
                result = repartition(tmp_path / "w", source=tmp_path / "lake", reuse=True, **arguments)
    assert (sorted(column(result)), result["rows_built"]) == (wanted, len(wanted))
    assert why in caplog.text


def test_which_plans_go_row_by_row(spark):  # noqa: F811
    rows = hide_number(tag_as_source(spark.range(3).withColumn(NUMBER, F.col("id"))))
    plans = {
        "it does": [
            rows,
            rows.where("id > 0").fillna(0).toDF("a"),
            rows.select(F.udf(lambda one: one, "long")("id")),
        ],
        "the step": [
            *(rows.limit(1), rows.groupBy("id").count(), rows.union(rows), rows.join(rows, "id")),
            *(
                rows.sample(fraction=0.5, seed=1),
                rows.mapInArrow(lambda some: some, rows.schema),
                rows.sort("id"),
            ),
            rows.select(F.rank().over(Window.orderBy("id"))),
            rows.where(F.col("id") > rows.agg(F.avg("id")).scalar()),
        ],
        "a subquery": [rows.where(rows.where("id > 1").exists())],
        "an expression": [
            *(rows.where(F.rand(1) < 0.5), rows.select(F.monotonically_increasing_id())),
            rows.select(F.udf(lambda one: one, "long").asNondeterministic()("id")),
        ],
        "pandas or Arrow UDF": [rows.select(F.pandas_udf(lambda ids: ids - ids.min(), "long")("id"))],
        "the clock": [rows.select(F.current_date())],
    }
    wrong = [
        (wanted, index, why)
        for wanted, frames in plans.items()
        for index, frame in enumerate(frames)
        if wanted not in (why := why_not_row_by_row(frame, (), ordered=True) or "it does")
    ]
    assert wrong == []
    assert "Window" in why_not_row_by_row(rows, ["rank() OVER (ORDER BY id) > 1"], ordered=False)


def test_csv_keeps_its_order_its_limit_of_bad_rows_and_the_reading_of_a_fresh_build(tmp_path):
    arguments = {"source": tmp_path / "lake", "shuffle": False, "max_bad_rows": 1}
    put(tmp_path / "lake/a.csv", "n;on\n1;01.02.2024\nbad\n")
    put(tmp_path / "lake/c.csv", "n;on\n3;03.03.2024\n")
    assert column(repartition(tmp_path / "w", **arguments), "on") == [date(2024, 2, 1), date(2024, 3, 3)]

    put(tmp_path / "lake/b.csv", "n;on\n2;02.02.2024\n")
    result = repartition(tmp_path / "w", **arguments)
    assert (result["rows_built"], column(result, "n")) == (1, [1, 2, 3])
    assert open_dataset(result).manifest.details["bad_rows"] == 1

    put(tmp_path / "lake/d.csv", "n;on\n4;01.31.2024\n")  # so the month comes first
    assert column(repartition(tmp_path / "w", **arguments), "on")[0] == date(2024, 1, 2)
    put(tmp_path / "lake/e.csv", "n;on\n5;01.31.2024\nbad\n")
    with pytest.raises(DataError, match="one more than the 1 allowed"):
        repartition(tmp_path / "w", **arguments)


def test_checks_cover_the_stored_parts_too(tmp_path):
    arguments = {"source": tmp_path / "lake", "key": "id", "splits": {"train": "day = 1", "valid": "day > 1"}}
    for day in (1, 2):
        put(tmp_path / f"lake/day={day}/x.parquet", ids(day))
    repartition(tmp_path / "w", **arguments)
    with pytest.raises(DataError, match="The split 'valid' is empty"):
        repartition(tmp_path / "w", window={"day": (1, 1)}, **arguments)
    put(tmp_path / "lake/day=3/x.parquet", ids(1, 1))
    with pytest.raises(DataError, match="No key may be in two splits"):
        repartition(tmp_path / "w", **arguments)


def test_in_a_window_stratify_deals_each_partition_by_itself(tmp_path):
    for day in range(3):
        for half in (0, 1):
            put(tmp_path / f"lake/day={day}/{half}.parquet", ids(2 * day + half) | {"y": np.arange(50) < 5})
    arguments = {"source": tmp_path / "lake", "splits": SPLITS, "stratify": "y"}
    repartition(tmp_path / "w", window={"day": (0, 1)}, **arguments)

    moved = repartition(tmp_path / "w", window={"day": (1, 2)}, **arguments)

    assert moved["rows_built"] == 100
    assert Counter(column(moved, "y", "valid")) == {True: 6, False: 54}
    assert rows_of(moved) == rows_of(repartition(tmp_path / "fresh", window={"day": (1, 2)}, **arguments))


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_table_is_followed_through_appends_and_deletes(tmp_path, kind):
    if kind == "delta":
        table = tables.Delta(Location.parse(tmp_path / "table"))
        append = lambda rows: table.write(rows, partition_by=["day"])  # noqa: E731
    else:
        table = tables.Iceberg(tmp_path, f"file://{tmp_path}/lake")
        append = table.table.append

    def run(build, workspace="w"):
        source = tmp_path / "table" if kind == "delta" else table.table.metadata_location
        window = {"day": ("2026-01-02", None)}
        return build(tmp_path / workspace, source=source, splits=SPLITS, key="id", window=window)

    append(tables.rows(range(60)))
    assert run(repartition)["rows_built"] == 40
    append(tables.rows(range(61, 160, 3)))
    assert run(without_spark)["rows_built"] == 33
    table.delete_in_place([0, 3, 8])
    result = run(without_spark)
    assert result["rows_built"] == 30
    assert rows_of(result) == rows_of(run(repartition, "fresh"))


def test_a_build_that_fails_goes_on_from_its_finished_parts(tmp_path, monkeypatch):
    for day in range(4):
        put(tmp_path / f"lake/{day}.json", "".join(f'{{"id": {one}}}\n' for one in ids(day + 1)["id"]))
    write, rounds = job.Query.write, []

    def fail_in_second_round(query, folders):
        rounds.append(folders)
        return write(query, folders) if len(rounds) == 1 else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(job, "_LOCAL_ROUND_BYTES", 2 * (tmp_path / "lake/0.json").stat().st_size)
        patch.setattr(job.Query, "write", fail_in_second_round)
        with pytest.raises(ZeroDivisionError):
            repartition(tmp_path / "w", source=tmp_path / "lake")

    result = repartition(tmp_path / "w", source=tmp_path / "lake")

    assert (result["rows_built"], len(set(column(result))), result["rows"]) == (100, 200, {"train": 200})
