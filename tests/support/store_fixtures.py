"""Fixtures of the stores. Each server starts once for a worker, at its first use."""

import json
import uuid

import pytest

from airflow_torch.loading.cache import compressor
from airflow_torch.storage.location import Location
from tests.support.stores import azurite, gcs_emulator, hdfs, minio


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` needs no server."""
    for item in items:
        if {"s3", "azure", "gcs"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("s3")) as store:
        yield store


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azure")) as store:
        yield store


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    with gcs_emulator(tmp_path_factory.mktemp("gcs")) as store:
        yield store


@pytest.fixture(scope="module")
def hadoop(tmp_path_factory):
    with hdfs(tmp_path_factory.mktemp("hadoop")) as store:
        yield store


@pytest.fixture
def bucket(s3):
    """A new folder on S3."""
    return Location.parse(f"{s3.uri}/{uuid.uuid4().hex}", s3.options)


@pytest.fixture
def connect(monkeypatch):
    def connect(connection):
        monkeypatch.setenv(
            "AIRFLOW_CONN_C", connection if isinstance(connection, str) else json.dumps(connection)
        )
        return "c"

    return connect


@pytest.fixture(autouse=True)
def _no_metadata_server(monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compressor, "compression_stats", compressor.CompressionStats())
    return tmp_path / "cache"
