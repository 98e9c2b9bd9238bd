"""deltalake reaches the same files, as the same user, as a Location does."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location
from airflow_torch.storage.object_store import object_store_options
from tests.support.stores import SECRET


def write(table):
    uri, options = object_store_options(table)
    write_deltalake(uri, pa.table({"id": [1, 2, 3]}), storage_options=options)


def ids(table):
    uri, options = object_store_options(table)
    return pa.table(DeltaTable(uri, storage_options=options).scan())["id"].to_pylist()


@pytest.mark.parametrize("name", ["trips", "day=1 #2?é"])
def test_a_table_on_disk(tmp_path, name):
    table = Location.parse(tmp_path / name)
    write(table)
    assert (table / "_delta_log").is_folder()
    assert ids(table) == [1, 2, 3]


@pytest.mark.parametrize("name", ["trips", "day=1 #2?é"])
def test_a_table_on_s3(bucket, name):
    table = Location(f"{bucket.uri.replace('s3', 's3a', 1)}/{name}", bucket.options)
    write(table)
    assert (table / "_delta_log").is_folder()
    assert ids(table) == [1, 2, 3]


def test_a_role_and_the_hosts_identity_on_s3(s3, bucket, monkeypatch):
    write(bucket)
    role = {"RoleArn": "arn:aws:iam::123456789012:role/reader", "RoleSessionName": "tests"}
    assumed = Location(bucket.uri, s3.options | {"role": role, "sts_endpoint_url": s3.endpoint})
    options = object_store_options(assumed)[1]
    assert options["aws_session_token"]
    assert SECRET not in options.values()
    assert ids(assumed) == [1, 2, 3]

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    own = Location(bucket.uri, {"endpoint_url": s3.endpoint, "skip_instance_cache": True})
    assert ids(own) == [1, 2, 3]


def test_another_store_is_refused():
    with pytest.raises(ConfigurationError, match="no client for 'sftp'"):
        object_store_options(Location("sftp://127.0.0.1/trips"))
