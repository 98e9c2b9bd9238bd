"""deltalake reaches the same files, as the same user, as a Location does."""

import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from azure.storage.blob import generate_container_sas
from deltalake import DeltaTable, write_deltalake

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.deltalake_options import deltalake_uri_and_options
from airflow_torch.storage.location import Location
from tests.support.stores import AZURE_KEY, SECRET


def write(table):
    uri, options = deltalake_uri_and_options(table)
    write_deltalake(uri, pa.table({"id": [1, 2, 3]}), storage_options=options)


def ids(table):
    uri, options = deltalake_uri_and_options(table)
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
    role = {
        "RoleArn": "arn:aws:iam::123456789012:role/reader",
        "RoleSessionName": "tests",
        "DurationSeconds": 900,
    }
    assumed = Location(bucket.uri, s3.options | {"role": role, "sts_endpoint_url": s3.endpoint})
    options = deltalake_uri_and_options(assumed)[1]
    assert options["aws_session_token"]
    assert SECRET not in options.values()
    assert ids(assumed) == [1, 2, 3]
    assert deltalake_uri_and_options(assumed)[1] == options  # fresh keys are kept

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    own = Location(bucket.uri, {"endpoint_url": s3.endpoint, "skip_instance_cache": True})
    assert ids(own) == [1, 2, 3]


def test_a_public_bucket(s3, bucket):
    """object_store reads GCS through its XML API, which the emulator lacks and which is S3's."""
    write(bucket)
    allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    policy = {"Version": "2012-10-17", "Statement": [allowed | {"Resource": ["arn:aws:s3:::bucket*"]}]}
    client = bucket.call_store(lambda store: store.fs)
    client.call_s3("put_bucket_policy", Bucket="bucket", Policy=json.dumps(policy))
    try:
        assert ids(Location(bucket.uri, {"anon": True, "endpoint_url": s3.endpoint})) == [1, 2, 3]
        google = Location(bucket.uri.replace("s3", "gcs", 1), {"token": "anon", "endpoint_url": s3.endpoint})
        assert ids(google) == [1, 2, 3]
    finally:
        client.call_s3("delete_bucket_policy", Bucket="bucket")


def test_a_table_on_azure(azure):
    table = Location(f"{azure.uri}/day=1 #2", azure.options)
    write(table)
    assert (table / "_delta_log").is_folder()
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    signature = generate_container_sas("account", "lake", AZURE_KEY, permission="rl", expiry=tomorrow)
    signed = {"connection_string": f"BlobEndpoint={azure.endpoint};SharedAccessSignature={signature}"}
    assert ids(table) == ids(Location(table.uri, signed)) == [1, 2, 3]


@pytest.mark.slow
def test_a_table_on_hdfs(hadoop):
    table = Location(f"{hadoop.uri}/tables/day=1+2,@!$&'()")
    write(table)
    assert (table / "_delta_log").is_folder()
    assert ids(table) == [1, 2, 3]


@pytest.mark.slow
def test_a_token_that_deltalake_cannot_take_is_refused():
    table = Location("gs://bucket/trips", {"access_token": "a-token", "endpoint_url": "http://127.0.0.1:9"})
    with pytest.raises(ConfigurationError, match="takes a service account's key"):
        deltalake_uri_and_options(table)


@pytest.mark.parametrize(
    ("uri", "message"),
    [("sftp://127.0.0.1/trips", "no client for 'sftp'"), ("hdfs://127.0.0.1/my trips", "Rename the folder")],
)
def test_a_place_that_deltalake_cannot_open_is_refused(uri, message):
    with pytest.raises(ConfigurationError, match=message):
        deltalake_uri_and_options(Location(uri))
