"""One contract for every store, and what happens when a store refuses or goes away."""

import re
import subprocess
import sys
import threading
import uuid

import pytest
from azure.storage.blob import BlobClient

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.workspace import check_writable
from airflow_torch.storage.directories import remove_if_empty
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import ExpiredCredentialsError, StoreUnreachableError
from tests.support.servers import free_port
from tests.support.stores import AZURE_KEY, SECRET, SECRET_CORE
from tests.support.web import web

SERVERS = [pytest.param(store, marks=pytest.mark.slow) for store in ("s3a", "s3", "hdfs", "gcs", "azure")]
CALLS = ("exists", "is_folder", "size", "children", "files", "read_bytes", "open", "remove")


@pytest.fixture(params=["file", "memory", "local", *SERVERS])
def folder(request, tmp_path):
    if request.param.startswith("s3"):
        bucket = request.getfixturevalue("bucket")
        return Location.parse(bucket.uri.replace("s3", request.param, 1), bucket.options)
    if request.param in ("gcs", "azure"):
        store = request.getfixturevalue(request.param)
        return Location.parse(f"{store.uri}/{uuid.uuid4().hex}", store.options)
    # "local" stands for the fsspec stores that have real folders, such as SFTP.
    roots = {"file": tmp_path, "memory": "memory://", "local": f"local://{tmp_path}"}
    root = roots.get(request.param) or request.getfixturevalue("hadoop").uri
    return Location.parse(f"{root}/{uuid.uuid4().hex}")


def names(folder, pattern=None):
    return [entry.location.relative_to(folder) for entry in (folder / pattern if pattern else folder).files()]


def test_what_is_missing(folder):
    assert (folder.exists(), folder.is_folder(), folder.children(), folder.files()) == (False, False, [], [])
    folder.remove()
    for call in (folder.read_bytes, folder.size, folder.open, lambda: folder.move(folder.parent / "other")):
        with pytest.raises(FileNotFoundError):
            call()


def test_reading(folder, tmp_path):
    file, content = folder / "a/data", bytes(range(256)) * 40_000
    file.write_bytes(content)
    (folder / "a/empty").write_bytes(b"")

    assert (file.size(), file.is_folder(), file.parent.is_folder()) == (len(content), False, True)
    for start, end in [(3, 9), (5, 5), (len(content) - 2, len(content) + 9), (10**8, 10**8 + 1)]:
        assert file.read_bytes(start, end) == content[start:end]
    assert (folder / "a/empty").read_bytes() == (folder / "a/empty").read_bytes(0, 4) == b""
    with file.open() as stream:
        stream.seek(-3, 2)
        assert stream.read() == content[-3:]
    with file.local_copy() as path:
        assert path.read_bytes() == content
    assert not (file / "manifest.json").exists()


def test_listings_follow_every_change(folder):
    for name in ("day=1/a.csv", "day=1/b.txt", "day=2/deep/c.csv", "day=10/d #?;%20+é.csv"):
        (folder / name).write_bytes(b"1")

    assert [child.name for child in folder.children()] == ["day=1", "day=10", "day=2"]
    assert names(folder, "day=1") == ["day=1/a.csv", "day=1/b.txt"]
    assert names(folder, "day=?") == ["day=1/a.csv", "day=1/b.txt", "day=2/deep/c.csv"]
    assert names(folder, "*/*.csv") == ["day=1/a.csv", "day=10/d #?;%20+é.csv"]
    assert names(folder, "**/c.csv") == names(folder, "*/deep") == ["day=2/deep/c.csv"]
    assert (folder / "day=1/a.csv").children() == []
    (before,) = (folder / "day=1/a.csv").files()
    (folder / "day=1/a.csv").write_bytes(b"2")
    assert (folder / "day=1/a.csv").files()[0].revision != before.revision

    (folder / "day=1").remove()
    (folder / "day=2").move(folder / "new/place")
    assert names(folder) == ["day=10/d #?;%20+é.csv", "new/place/deep/c.csv"]
    assert not (folder / "day=2").exists()


def test_a_failed_write_leaves_the_old_file(folder):
    file = folder / "state"
    file.write_bytes(b"old")
    with pytest.raises(KeyError), file.atomic_write() as draft:  # noqa: PT012
        draft.write_bytes(b"half")
        assert folder.children() == [file]
        raise KeyError
    assert (file.read_bytes(), names(folder)) == (b"old", ["state"])


@pytest.mark.parametrize("folder", SERVERS[1:], indirect=True)
def test_a_file_that_another_process_replaces_is_always_whole(folder):
    file = folder / "status"
    file.write_json([0])
    assert folder.children() == [file]
    script = (
        "from airflow_torch.storage.location import Location\n"
        f"folder = Location.parse({folder.uri!r}, {folder.options!r})\n"
        "for n in range(1, 16): (folder / 'status').write_json([n] * (n % 4 * 999 + 1))\n"
        "(folder / 'new').write_bytes(b'')"
    )
    with subprocess.Popen([sys.executable, "-"], stdin=subprocess.PIPE, text=True) as writer:
        writer.stdin.write(script)
        writer.stdin.close()
        while writer.poll() is None:
            seen = file.read_json()
            assert seen == [seen[0]] * (seen[0] % 4 * 999 + 1)
            assert {child.name for child in folder.children()} - {"new"} == {"status"}
    assert file.read_json()[0] == 15
    assert folder.children() == [folder / "new", file]


@pytest.mark.parametrize("odd", ["fold[1].pt", "fold?.pt", "fold*.pt", "fold1.pt#2"])
def test_a_name_that_looks_like_a_glob_touches_no_sibling(folder, odd):
    siblings = ["a/fold1.pt", "b/fold1.pt/fold1.pt"]
    for name in [*siblings, f"a/{odd}", f"b/{odd}/{odd}", f"b/{odd}/fold1.pt"]:
        (folder / name).write_bytes(name.encode())
    assert (folder / f"a/{odd}").read_bytes() == f"a/{odd}".encode()
    assert names(folder, f"a/{odd}") == [f"a/{odd}"]

    (folder / f"b/{odd}").move(folder / f"c/{odd}")
    assert (folder / f"c/{odd}/{odd}").read_bytes() == f"b/{odd}/{odd}".encode()
    for name in (f"a/{odd}", f"a/{odd}", f"c/{odd}"):
        (folder / name).remove()
    assert not (folder / f"c/{odd}").exists()
    assert names(folder) == siblings
    assert [(folder / name).read_bytes().decode() for name in siblings] == siblings


@pytest.mark.parametrize(
    "root",
    ["abfss://lake@account.dfs.core.windows.net", "abfs://account.dfs.core.windows.net/lake", "az://lake"],
)
def test_a_listing_keeps_the_spelling_of_its_uri(azure, root):
    trips = Location.parse(f"{root}/trips", azure.options)
    (trips / "a.parquet").write_bytes(b"1")
    for pattern in ("trips", "trips/a.parquet", "tr*/*.parquet"):
        (entry,) = (trips.parent / pattern).files()
        assert (entry.location.uri, entry.location.read_bytes()) == (f"{root}/trips/a.parquet", b"1")
    assert trips / "a.parquet" in [entry.location for entry in trips.parent.files()]


def test_a_local_listing_follows_links(tmp_path):
    folder = Location.parse(tmp_path)
    (folder / "elsewhere/.a").write_bytes(b"123")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/folder").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/file").symlink_to(tmp_path / "elsewhere/.a")
    assert names(folder, "data") == names(folder, "d*/**") == ["data/file", "data/folder/.a"]
    assert [entry.size for entry in (folder / "data").files()] == [3, 3]


def test_a_folder_that_a_console_made_is_listed_and_removed(azure, gcs):
    blobs, objects = (Location(f"{store.uri}/marked", store.options) for store in (azure, gcs))
    for name, marks in [("marked", {"hdi_isfolder": "true"}), ("marked/inner/", None)]:
        with BlobClient.from_connection_string(azure.options["connection_string"], "lake", name) as blob:
            blob.upload_blob(b"", metadata=marks)
    objects.call_store(lambda store: store.fs.pipe_file("bucket/marked/inner/", b""))
    for folder in (blobs, objects):
        (folder / "inner/a").write_bytes(b"1")
        assert names(folder) == ["inner/a"]
        folder.remove()
        assert not folder.exists()


@pytest.mark.parametrize("call", CALLS)
def test_a_wrong_key_and_a_missing_container_are_configuration_errors(azure, call):
    wrong = {"connection_string": azure.options["connection_string"].replace(AZURE_KEY, "d3Jvbmc=")}
    with pytest.raises(ConfigurationError, match=r"is refused.*storage_conn_id"):
        getattr(Location("az://lake/x", wrong), call)()
    with pytest.raises(ConfigurationError, match="container of az://absent/x does not exist"):
        getattr(Location("az://absent/x", azure.options), call)()


def test_a_missing_bucket_on_gcs_is_no_empty_folder(gcs):
    with pytest.raises(ConfigurationError, match="bucket of gs://absent/x does not exist"):
        Location("gs://absent/x", gcs.options).files()


@pytest.mark.slow
def test_what_gcs_answers_and_its_emulator_does_not():
    with web(lambda request: (int(re.search(r"/o/(\d+)", request.path)[1]), b"no")) as url:
        bucket = Location("gs://bucket", {"token": "anon", "endpoint_url": url})
        assert (bucket / "416").read_bytes(5, 9) == b""
        for status in ("401", "403"):
            with pytest.raises(ConfigurationError, match=r"(?s)is refused.*storage_conn_id"):
                (bucket / status).read_bytes()
        with pytest.raises(ExpiredCredentialsError, match="keyfile_dict"):
            Location("gs://bucket/401", {"access_token": "an-old-token", "endpoint_url": url}).read_bytes()


@pytest.mark.slow
def test_a_folder_that_azure_will_not_delete_stays():
    """As with a hierarchical namespace, which Azurite lacks."""
    asked = []

    def reply(request):
        asked.append(request.command)
        if request.command == "HEAD":
            return 200, b"", {"x-ms-meta-hdi_isfolder": "true", "x-ms-blob-type": "BlockBlob"}
        return 409, b"", {"x-ms-error-code": "DirectoryIsNotEmpty"}

    with web(reply) as url:
        remove_if_empty(Location("az://lake/full", {"connection_string": f"BlobEndpoint={url}/account"}))
    assert asked == ["HEAD", "DELETE"]


@pytest.mark.parametrize("call", CALLS)
def test_wrong_keys_and_a_missing_bucket_are_configuration_errors(s3, call):
    wrong = Location.parse(f"{s3.uri}/x", s3.options | {"secret": f"{SECRET}!"})
    with pytest.raises(ConfigurationError, match=r"signature.*storage_conn_id") as caught:
        getattr(wrong, call)()
    assert SECRET_CORE not in str(caught.value)
    with pytest.raises(ConfigurationError, match=r"bucket of s3://absent/x does not exist"):
        getattr(Location.parse("s3://absent/x", s3.options), call)()


def test_s3fs_still_has_the_retry_count_that_we_set():
    from s3fs import S3FileSystem

    assert S3FileSystem.retries > 1


def test_a_workspace_creates_no_bucket(s3):
    with pytest.raises(ConfigurationError, match="does not exist"):
        check_writable(Location.parse("s3://absent", s3.options))


@pytest.mark.parametrize("scheme", ["s3", "hdfs", pytest.param("az", marks=pytest.mark.slow)])
def test_a_store_that_is_down_is_not_taken_for_an_empty_one(scheme, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_RETRY_SECONDS", "0")
    address = f"127.0.0.1:{free_port()}"
    once = {"retries": {"total_max_attempts": 1}}
    options = {"key": "k", "secret": SECRET, "endpoint_url": f"http://{address}", "config_kwargs": once}
    if scheme == "az":
        options = {
            "connection_string": f"BlobEndpoint=http://{address}/a;AccountName=a;AccountKey={AZURE_KEY}"
        }
    file = Location(f"hdfs://{address}/x") if scheme == "hdfs" else Location(f"{scheme}://bucket/x", options)
    for call in CALLS:
        with pytest.raises(StoreUnreachableError, match="Cannot reach"):
            getattr(file, call)()


def test_a_write_waits_for_the_store_to_come_back(s3, bucket):
    s3.stop()
    restart = threading.Timer(1.5, s3.start)
    restart.start()
    (bucket / "late").write_bytes(b"kept")
    restart.join()
    assert (bucket / "late").read_bytes() == b"kept"
