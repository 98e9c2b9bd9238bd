"""What is built again and what is reused, on one JVM that is also a Spark Connect server."""

import os
import socket

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from airflow_torch import SparkTorchHook, features, open_dataset, training
from airflow_torch.spark.sources.dependencies import find_other_input, tag_as_source
from tests.support.changes import unseen  # noqa: F401
from tests.support.prepare import run_prepare
from tests.support.spark import repartition

pytestmark = pytest.mark.usefixtures("connect")


@pytest.fixture(scope="module")
def connect():
    """The settings that reach the server. Without them, an operator borrows its classic session."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    conf = {
        "spark.master": "local[2]",
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    with SparkTorchHook(spark_conf=conf).session():
        yield {"spark.master": f"sc://127.0.0.1:{port}"}


@pytest.fixture
def source(tmp_path):
    pq.write_table(pa.table({"id": [1, 2, 3]}), tmp_path / "source.parquet")
    return tmp_path / "source.parquet"


def values(result, name="id"):
    return sorted(open_dataset(result).to_arrow()[name].to_pylist())


def test_by_default_a_refine_sees_the_change(tmp_path, source, unseen, caplog):  # noqa: F811
    read, change = unseen

    def refine(rows):
        return rows.where(rows.id == read())

    for number in (1, 2):
        change(number)
        with caplog.at_level("INFO"):
            assert values(repartition(tmp_path / "w", source=source, refine=refine)) == [number]
    assert "pass reuse=True" in caplog.text


def test_only_a_vouched_dataset_is_reused_and_false_replaces_it(tmp_path, source, monkeypatch):
    def refine(rows):
        return rows.where(rows.id >= int(os.getenv("LEAST")))

    def run(least, **arguments):
        monkeypatch.setenv("LEAST", str(least))
        result = repartition(tmp_path / "w", source=source, refine=refine, **arguments)
        return result["reused"], values(result)

    assert run(1) == (False, [1, 2, 3])
    assert run(2, reuse=True) == (False, [2, 3])
    assert run(3, reuse="False") == (False, [3])
    assert run(3, reuse="True") == (True, [3])


def test_a_captured_frame_counts_by_its_content(tmp_path, source):
    def run(names):
        frame = pd.DataFrame({"id": [1, 2], "name": names})

        def refine(rows):
            return rows.join(rows.sparkSession.createDataFrame(frame), "id")

        result = repartition(tmp_path / "w", source=source, refine=refine, reuse=True)
        return result["reused"], values(result, "name")

    assert [run(["a", "b"]), run(["a", "b"])] == [(False, ["a", "b"]), (True, ["a", "b"])]
    assert run(["a", "c"]) == (False, ["a", "c"])


@pytest.mark.parametrize(
    "arguments",
    [
        {"refine": lambda rows: rows.withColumn("at", F.current_timestamp()), "reuse": True},
        {"splits": {"train": "id < year(current_date())"}},
        {"splits": {"train": "id < year(DATE 'today')"}},
        {"source": None, "sql": "SELECT now() AS at", "source_version": "1"},
    ],
)
def test_a_plan_that_reads_the_clock_is_stored_under_no_key(tmp_path, source, arguments):
    results = [repartition(tmp_path / "w", **{"source": source} | arguments) for _ in range(2)]
    assert [result["reused"] for result in results] == [False, False]


def test_another_source_is_reused_only_with_a_version(tmp_path, source):
    other = str(tmp_path / "other.parquet")

    def joined(rows):
        return rows.join(rows.sparkSession.read.parquet(other), "id")

    def run(ids, **arguments):
        pq.write_table(pa.table({"id": ids}), other)
        result = repartition(tmp_path / "w", source=source, refine=joined, reuse=True, **arguments)
        return result["reused"], values(result)

    assert [run([1]), run([2])] == [(False, [1]), (False, [2])]
    assert [run([2], source_version="1"), run([2], source_version="1")] == [(False, [2]), (True, [2])]


@pytest.mark.parametrize("kind", ["classic", "connect"])
def test_what_a_plan_tells(connect, kind, source, tmp_path):
    pq.write_table(pq.read_table(source), other := str(tmp_path / "other.parquet"))
    with SparkTorchHook(spark_conf=connect if kind == "connect" else {}).session() as session:
        assert ("connect" in type(session).__module__) == (kind == "connect")
        rows, others = tag_as_source(session.read.parquet(str(source))), session.read.parquet(other)
        rows.createOrReplaceTempView("own")
        session.sql("SELECT current_date AS day").createOrReplaceTempView("calendar")
        wide = [f"id AS c{number}" for number in range(40)]
        clocks = ("current_timestamp()", "current_date", "now()", "unix_timestamp()", "localtimestamp()")
        clocks += ("curdate()", "date('today')", "to_date('yesterday')", "(SELECT max(day) FROM calendar)")
        draws = ("rand()", "randn()", "uuid()", "shuffle(array(id))", "randstr(3)", "uniform(0, 9)")
        plans = {
            "the clock": [rows.selectExpr(*wide, f"{clock} AS x") for clock in clocks],
            "random numbers": [
                *(rows.selectExpr(f"{draw} AS x") for draw in draws),
                *(rows.orderBy(F.rand()), rows.sample(0.5), rows.sampleBy("id", {1: 0.5})),
            ],
            "another source": [
                *(others, rows.union(others), others.join(rows, "id")),
                rows.where(f"id > (SELECT min(id) FROM parquet.`{other}`)"),
                rows.withColumn("a\nb", F.lit("\n")).where(f"id IN (SELECT id FROM parquet.`{other}`)"),
            ],
            "nothing": [
                *(rows, rows.union(rows), rows.join(rows.groupBy("id").count(), "id")),
                *(
                    rows.sample(fraction=0.5, seed=7),
                    rows.orderBy(F.rand(7)),
                    rows.select("_metadata.file_size"),
                ),
                rows.join(session.createDataFrame([(1, "a")], "id INT, name STRING"), "id"),
                rows.selectExpr("id AS now", "id AS `current_time`", "unix_timestamp(date(string(id))) AS s"),
                session.sql("WITH t AS (SELECT * FROM own) SELECT (SELECT max(id) FROM t) FROM range(2)"),
            ],
        }
        wrong = [
            (wanted, index, found)
            for wanted, frames in plans.items()
            for index, frame in enumerate(frames)
            if not (found := find_other_input(frame, "", sources_count=True) or "nothing").startswith(wanted)
        ]
    assert wrong == []


def test_over_connect_only_a_refine_that_goes_row_by_row_spares_the_old_files(tmp_path, connect):
    def run(refine):
        return repartition(tmp_path / "w", source=lake, refine=refine, reuse=True, spark_conf=connect)

    def doubled(rows):
        return rows.selectExpr("2 * id AS id")

    (lake := tmp_path / "lake").mkdir()
    for number in range(3):
        pq.write_table(pa.table({"id": [number]}), lake / f"{number}.parquet")
        result = number and run(doubled)
    assert (result["rows_built"], values(result)) == (1, [0, 2, 4])
    assert not open_dataset(run(lambda rows: rows.withColumn("n", F.lit(rows.count())))).manifest.parts


@pytest.mark.parametrize("layout", [{"shard_size": "20KB"}, {"shuffle": False, "num_shards": 3}])
def test_after_an_identical_rebuild_the_next_tasks_are_reused_and_a_position_holds(tmp_path, layout):
    pq.write_table(pa.table({"id": range(9000)}), source := tmp_path / "source.parquet")

    def run(least):
        first = repartition(
            tmp_path / "w", source=source, refine=lambda rows: rows.where(f"id >= {least}"), **layout
        )
        prepared = run_prepare(tmp_path / "w", first, features={"x": features.Numeric("id")})
        return first, prepared["reused"], repartition(tmp_path / "w", source=first)["reused"]

    (first, *_), (second, *reused) = run(1), run(1)

    assert (second["reused"], second["fingerprint"], reused) == (False, first["fingerprint"], [True, True])
    before, after = (training.Loader(result, batch_size=100) for result in (first, second))
    next(batches := iter(before))
    after.load_state_dict(before.state_dict())
    assert next(iter(after))["id"].equal(next(batches)["id"])
    assert run(2)[1:] == (False, False)
