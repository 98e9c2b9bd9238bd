"""One contract for every store, and what happens when a store refuses or goes away."""

import subprocess
import sys
import threading
import uuid

import pytest

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.workspace import check_writable
from airflow_torch.storage.failures import UnreachableError
from airflow_torch.storage.location import Location
from tests.support.servers import free_port
from tests.support.stores import SECRET, SECRET_CORE

SERVERS = [pytest.param(store, marks=pytest.mark.slow) for store in ("s3", "s3a", "hdfs")]
CALLS = ("exists", "is_folder", "size", "children", "files", "read_bytes", "open", "remove")


@pytest.fixture(params=["file", "memory", *SERVERS])
def folder(request, tmp_path):
    if request.param.startswith("s3"):
        bucket = request.getfixturevalue("bucket")
        return Location.parse(bucket.uri.replace("s3", request.param, 1), bucket.options)
    root = {"file": tmp_path, "memory": "memory://"}.get(request.param) or request.getfixturevalue(
        "hadoop"
    ).uri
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
    with pytest.raises(KeyError), file.staged() as draft:  # noqa: PT012
        draft.write_bytes(b"half")
        assert folder.children() == [file]
        raise KeyError
    assert (file.read_bytes(), names(folder)) == (b"old", ["state"])


@pytest.mark.parametrize("folder", SERVERS[::2], indirect=True)
def test_a_file_that_another_process_replaces_is_always_whole(folder):
    file = folder / "pulse"
    file.write_json([0])
    assert folder.children() == [file]
    script = (
        "from airflow_torch.storage.location import Location\n"
        f"folder = Location.parse({folder.uri!r}, {folder.options!r})\n"
        "for n in range(1, 16): (folder / 'pulse').write_json([n] * (n % 4 * 999 + 1))\n"
        "(folder / 'new').write_bytes(b'')"
    )
    with subprocess.Popen([sys.executable, "-"], stdin=subprocess.PIPE, text=True) as writer:
        writer.stdin.write(script)
        writer.stdin.close()
        while writer.poll() is None:
            seen = file.read_json()
            assert seen == [seen[0]] * (seen[0] % 4 * 999 + 1)
            assert {child.name for child in folder.children()} - {"new"} == {"pulse"}
    assert file.read_json()[0] == 15
    assert folder.children() == [folder / "new", file]


def test_removing_a_name_that_looks_like_a_glob_spares_its_neighbours(bucket):
    for name in ("run[1]/a", "run1/a"):
        (bucket / name).write_bytes(b"1")
    (bucket / "run[1]").remove()
    assert names(bucket) == ["run1/a"]


@pytest.mark.parametrize("call", CALLS)
def test_wrong_keys_and_a_missing_bucket_are_configuration_errors(s3, call):
    wrong = Location.parse(f"{s3.uri}/x", s3.options | {"secret": f"{SECRET}!"})
    with pytest.raises(ConfigurationError, match=r"signature.*storage_conn_id") as caught:
        getattr(wrong, call)()
    assert SECRET_CORE not in str(caught.value)
    with pytest.raises(ConfigurationError, match=r"bucket of s3://absent/x does not exist"):
        getattr(Location.parse("s3://absent/x", s3.options), call)()


def test_a_workspace_creates_no_bucket(s3):
    with pytest.raises(ConfigurationError, match="does not exist"):
        check_writable(Location.parse("s3://absent", s3.options))


@pytest.mark.parametrize("scheme", ["s3", "hdfs"])
def test_a_store_that_is_down_is_not_taken_for_an_empty_one(scheme, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_RETRY_SECONDS", "0")
    address = f"127.0.0.1:{free_port()}"
    once = {"retries": {"total_max_attempts": 1}}
    options = {"key": "k", "secret": SECRET, "endpoint_url": f"http://{address}", "config_kwargs": once}
    file = Location("s3://bucket/x", options) if scheme == "s3" else Location(f"hdfs://{address}/x")
    for call in CALLS:
        with pytest.raises(UnreachableError, match="Cannot reach"):
            getattr(file, call)()


def test_a_write_waits_for_the_store_to_come_back(s3, bucket):
    s3.stop()
    restart = threading.Timer(1.5, s3.start)
    restart.start()
    (bucket / "late").write_bytes(b"kept")
    restart.join()
    assert (bucket / "late").read_bytes() == b"kept"
