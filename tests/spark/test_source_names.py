import pytest

from airflow_torch.sources.file_reader import ReadReport
from airflow_torch.sources.listing import Source
from airflow_torch.spark.sources.written import record_reading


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
