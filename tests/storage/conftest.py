import uuid

import pytest

from airflow_torch.loading import compressor
from airflow_torch.storage.location import Location
from tests.support.stores import hdfs, minio


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` needs no server."""
    for item in items:
        if "s3" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("s3")) as store:
        yield store


@pytest.fixture(scope="module")
def hadoop(tmp_path_factory):
    with hdfs(tmp_path_factory.mktemp("hadoop")) as store:
        yield store


@pytest.fixture
def bucket(s3):
    """A new folder on S3."""
    return Location.parse(f"{s3.uri}/{uuid.uuid4().hex}", s3.options)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compressor, "outcome", compressor.Outcome())
    return tmp_path / "cache"
