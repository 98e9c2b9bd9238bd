import pytest

from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.spark.sources.config import SourceConfig
from airflow_torch.spark.sources.description import describe_source
from airflow_torch.spark.sources.written import record_reading
from airflow_torch.storage.location import ListedFile, Location


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("jdbc:postgresql://db:5432/trips?user=me&password=a@b", "jdbc:postgresql://db:5432/trips"),
        ("jdbc:sqlserver://db;password=hunter22", "jdbc:sqlserver://db"),
        ("jdbc:mysql://me:hunter22@db/trips", "jdbc:mysql"),
        ("jdbc:oracle:thin:me/hunter22@db", "jdbc:oracle"),
    ],
)
def test_a_database_is_named_without_its_login_or_its_query(url, named):
    source = Source(jdbc={"url": url, "dbtable": "(SELECT decrypt(a, 'hunter22') FROM b) c"})
    database, query = record_reading(source, ReadReport(), None)["source"]
    assert database == named
    assert query.startswith("a query with the digest")


def test_a_web_address_is_named_without_its_token_or_its_query():
    file = Location.parse("https://hunter22@files.example/trips.csv?code=hunter22")
    source = Source({None: [Listing(file, file.parent, "csv", [ListedFile(file, 5, "1")])]})

    described = describe_source(SourceConfig(source=source))

    assert described["names"] == [str(file)] == ["https://files.example/trips.csv?..."]
    assert "hunter22" not in str([described, record_reading(source, ReadReport(), None)])
