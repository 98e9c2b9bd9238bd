"""Sources on real stores, read by a Spark that has no jar for S3."""

import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from airflow_torch import SparkTorchHook, open_dataset
from airflow_torch.errors import DataError
from airflow_torch.sources.listing import Source, list_source
from airflow_torch.spark.sources.reading import read_source
from airflow_torch.storage.location import Location
from tests.support.conll import zipped
from tests.support.spark import repartition
from tests.support.stores import POSTGRES_DRIVER, SECRET, SECRET_CORE, postgres

pytestmark = pytest.mark.slow

TYPED = pa.table(
    {
        "id": [1, 2],
        "a.b": pa.array([200, None], pa.uint8()),
        "kind": pa.array(["x", "y"]).dictionary_encode(),
        "at": pa.array([datetime(2020, 1, 2, 3, tzinfo=UTC), None], pa.timestamp("ms", "UTC")),
        "price": [Decimal("1.50"), None],
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "nested": [{"on": date(2020, 1, 1), "tags": ["t"]}, None],
    }
)


@pytest.fixture(scope="module")
def spark():
    with SparkTorchHook(spark_conf={"spark.jars": str(POSTGRES_DRIVER)}).session(short_job=True) as session:
        yield session


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with postgres(tmp_path_factory.mktemp("postgres")) as server:
        server.sql(
            "create table trips as select n as id, n * 0.5::float8 as fare from generate_series(1, 99) n"
        )
        yield server


def parquet(table, **settings):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **settings)
    return sink.getvalue().to_pybytes()


def as_orc(table):
    sink = pa.BufferOutputStream()
    orc.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def read(spark, folder, options=None, schema=None, ordered=False):
    listings = list_source(folder.uri, start=Path(), format_name=None, credentials={"s3": folder.options})
    return read_source(
        spark, Source({None: listings}, options=options or {}, schema=schema), ordered=ordered
    )[None]


def assert_no_secret(*places):
    for place in places:
        texts = [e.location.read_bytes() for e in place.files()] if isinstance(place, Location) else [place]
        assert not any(SECRET_CORE in str(text) for text in texts)


CASES = {
    "parquet": lambda: {
        "day=2020-01-01/n=1/a.parquet": parquet(TYPED),
        "day=2020-01-02/n=2/b.parquet": parquet(TYPED.select(["at"]), use_deprecated_int96_timestamps=True),
    },
    "orc": lambda: {"a.orc": as_orc(TYPED.select(["id", "price", "nested"]))},
    "csv": lambda: {
        "city=A%20B/a.csv": b'\xef\xbb\xbfid,the note,on\r\n1,"say ""hi"", ok",2020-01-01\r\n\r\n2,,\r\n',
        "city=Oslo/b.csv.gz": gzip.compress("on,id,the note\n2020-01-03,3.5,é\\\n".encode()),
    },
    "multiline": lambda: {"a.csv": b'id,note\n1,"two\nlines"\n2,plain\n'},
    "json": lambda: {
        "a.jsonl": b'{"id": 1, "x": {"y": [1]}}\n\n{"id": 2}\n',
        "b.json": b'[\n{"id": 3},\n{"id": 4}]',
    },
}


@pytest.mark.parametrize("case", CASES)
def test_s3_gives_what_sparks_own_reader_gives_from_disk(spark, bucket, tmp_path, case):
    frames = []
    for folder in (Location.parse(tmp_path / "source"), bucket):
        for name, content in CASES[case]().items():
            (folder / name).write_bytes(content)
        frames.append(read(spark, folder, {"multiline": "true"} if case == "multiline" else {}))
    local, remote = frames
    assert remote.dtypes == local.dtypes
    assert sorted(map(str, remote.collect())) == sorted(map(str, local.collect()))
    assert_no_secret(remote._jdf.queryExecution().toString())


@pytest.mark.parametrize("name", ["s3", "hadoop"])
def test_json_conll_and_binary_files_on_a_store(spark, request, name):
    store = request.getfixturevalue(name)
    root = Location.parse(f"{store.uri}/formats", store.options)

    def frame(format_name, file, content):
        (root / format_name / "n=1" / file).write_bytes(content)
        credentials = {root.uri.partition(":")[0]: store.options}
        listings = list_source(
            (root / format_name).uri, start=Path(), format_name=format_name, credentials=credentials
        )
        return read_source(spark, Source({None: listings}), ordered=True)[None]

    array = zipped(json.dumps([{"id": 2**53 + 1}, {}], indent=1).encode("utf-8-sig"))
    assert frame("json", "a", array).collect() == [(2**53 + 1, 1), (None, 1)]
    assert frame("conll", "a", gzip.compress(b"#a\tO\n")).collect() == [(["#a"], ["O"], 1)]
    files = frame("binaryFile", "a.png", b"\x89PNG")
    assert files.columns == ["path", "modificationTime", "length", "content", "n"]
    assert files.select("length", "content", "n").collect() == [(4, b"\x89PNG", 1)]


def test_a_ragged_row_on_s3_is_an_error(spark, s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_STORE", s3.connection)
    (bucket / "a.csv").write_bytes(b"id,x\n1,2\n3,4,5\n")
    with pytest.raises(DataError, match="3,4,5"):
        repartition(tmp_path, source=bucket.uri, storage_conn_id="store", source_schema="x INT, id INT")


@pytest.mark.parametrize("name", ["s3", "hadoop"])
def test_source_and_workspace_on_one_store(spark, request, monkeypatch, caplog, capfd, name):
    store = request.getfixturevalue(name)
    monkeypatch.setenv("AIRFLOW_CONN_STORE", store.connection)
    root = Location.parse(f"{store.uri.replace('s3:', 's3a:')}/both", store.options)
    for number in range(3):
        (root / f"in/{number}.parquet").write_bytes(
            parquet(pa.table({"id": range(number * 50, number * 50 + 50)}))
        )
    arguments = {"source": f"{root}/in/*.parquet", "storage_conn_id": "store", "shuffle": False}

    first, second = (repartition(f"{root}/work", **arguments) for _ in range(2))

    assert open_dataset(first, store.options).to_arrow()["id"].to_pylist() == list(range(150))
    assert second == first | {"reused": True, "rows_built": 0}
    assert_no_secret(root, first, caplog.text, capfd.readouterr())


def test_a_query_on_postgres(spark, database, tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setenv("AIRFLOW_CONN_DB", database.connection)
    plans = []

    def refine(frame):
        plans.append(frame._jdf.queryExecution().toString())
        return frame

    result = repartition(
        tmp_path,
        source_conn_id="db",
        sql="select * from trips where id > 9 -- a comment",
        options={"partitionColumn": "id", "lowerBound": 0, "upperBound": 99, "numPartitions": 2},
        refine=refine,
    )
    assert sorted(open_dataset(result).to_arrow()["id"].to_pylist()) == list(range(10, 100))
    assert "JDBCRelation" in plans[0]
    assert_no_secret(Location.parse(tmp_path), result, plans, caplog.text, capfd.readouterr())


@pytest.mark.parametrize(
    ("password", "options", "message"),
    [(f"{SECRET}!", {}, "refuses the login"), (SECRET, {"driver": "no.Such"}, "no JDBC driver.*spark.jars")],
    ids=["password", "driver"],
)
def test_a_wrong_login_or_driver_is_not_retried(
    spark, database, tmp_path, monkeypatch, password, options, message
):
    from airflow.sdk.exceptions import AirflowFailException

    monkeypatch.setenv(
        "AIRFLOW_CONN_DB", json.dumps(json.loads(database.connection) | {"password": password})
    )
    with pytest.raises(AirflowFailException, match=message) as caught:
        repartition(tmp_path, source=database.uri, table="trips", storage_conn_id="db", options=options)
    assert_no_secret(caught.getrepr(style="native", chain=True))
