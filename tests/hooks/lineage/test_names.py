import pytest
from airflow.sdk import Asset
from airflow.sdk.log import mask_secret
from openlineage.client.naming import dataset as standard

from airflow_torch.hooks.lineage.facets import asset_name
from airflow_torch.hooks.lineage.names import source_name
from airflow_torch.hooks.lineage.sql import catalog_tables, database_tables
from airflow_torch.storage.location import Location

ADLS = standard.ABFSS("lake", "acme", "/trips")


def spelt(naming):
    return naming.get_namespace(), naming.get_name()


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("/data/trips.csv", standard.LocalFileSystem("/data/trips.csv")),
        ("file:///data/trips/", standard.LocalFileSystem("/data/trips")),
        ("s3a://lake/city/trips", standard.S3("lake", "city/trips")),
        ("s3://lake", standard.S3("lake", "/")),
        ("gcs://lake/trips", standard.GCS("lake", "trips")),
        ("hdfs://etl@nn:8020/trips", standard.HDFS("nn", "8020", "/trips")),
        ("abfs://lake@acme.dfs.core.windows.net/trips", ADLS),
        ("abfss://acme.blob.core.windows.net/lake/trips", ADLS),
        ("az://lake/trips", ADLS),
        ("wasbs://lake@acme.blob.core.windows.net/trips", standard.WASBS("lake", "acme", "trips")),
        ("s3://lake/trips/year=2026/day=2026-01-31", standard.S3("lake", "trips")),
        ("s3://lake/trips/day=1/part-0.parquet", standard.S3("lake", "trips")),
        ("s3://lake/trips/day=*/hour=1/*.csv", standard.S3("lake", "trips")),
        ("s3://lake/day=1", standard.S3("lake", "/")),
        ("s3://lake/env=test/trips/day=1", standard.S3("lake", "env=test/trips")),
    ],
)
def test_files_have_the_standard_names_whichever_partition_is_read(uri, expected):
    options = {"connection_string": "BlobEndpoint=https://acme.blob;AccountName=acme;AccountKey=hush"}
    assert source_name(Location.parse(uri, options)) == spelt(expected)


def test_no_secret_of_a_url_is_in_its_name():
    mask_secret("in-the-path-of-a-link")
    url = "https://token@files.example/in-the-path-of-a-link/a.csv?X-Amz-Signature=a/b@c#d"

    assert source_name(Location.parse(url)) == ("https://files.example", "/***/a.csv")
    assert asset_name(Asset(name="m", uri="https://files.example/a?sig=hush")) == (
        "https://files.example",
        "/a",
    )


@pytest.mark.parametrize(
    ("url", "table", "expected"),
    [
        (
            "postgresql://DB/city?sslpassword=hush",
            "Trips",
            standard.Postgres("db", "5432", "city", "public", "trips"),
        ),
        ("postgresql://db:1,b:2/city", 'Raw."Trips"', standard.Postgres("db", "1", "city", "raw", "Trips")),
        ("postgresql://db/city?currentSchema=raw", "t", standard.Postgres("db", "5432", "city", "raw", "t")),
        ("mariadb://db/city", "trips", standard.MySQL("db", "3306", "city", "trips")),
        ("mysql://db:1/city", "old.trips", standard.MySQL("db", "1", "old", "trips")),
        ("oracle:thin:@//db/city", "raw.trips", standard.Oracle("db", "1521", "city", "raw", "trips")),
        ("oracle:thin:@db:1:sid", "trips", standard.Oracle("db", "1", "sid", "etl", "trips")),
    ],
)
def test_a_databases_table_has_the_standard_name(url, table, expected):
    assert list(database_tables({"url": f"jdbc:{url}", "dbtable": table, "user": "etl"})) == [spelt(expected)]


def test_a_query_reads_its_tables():
    query = "(WITH a AS (SELECT * FROM trips) SELECT * FROM a JOIN geo.zones ON 1 = 1 -- why\n) source_rows"
    url = "jdbc:sqlserver://db;databaseName=city;accessToken=hush"

    assert set(database_tables({"url": url, "dbtable": query})) == {
        ("mssql://db:1433", "city.dbo.trips"),
        ("mssql://db:1433", "city.geo.zones"),
    }


def test_sparks_tables_go_by_their_metastore_or_else_their_connection():
    sql = "SELECT * FROM Trips, lake.geo.zones, parquet.`s3a://lake/fares/day=1`, range(3)"
    conf = {"spark.hadoop.hive.metastore.uris": "thrift://meta:9083,thrift://spare:9083"}

    assert set(catalog_tables(sql, conf, "cluster")) == {
        spelt(standard.Hive("meta", "9083", "default", "trips")),
        ("spark://cluster", "lake.geo.zones"),
        ("s3://lake", "fares"),
    }
    assert list(catalog_tables("no SQL at all", conf, None)) == []
