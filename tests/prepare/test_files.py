import os
import threading
import traceback
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset
from airflow_torch.datasets.manifest import Manifest
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.features import Column, Numeric
from airflow_torch.prepare import chunks, files
from airflow_torch.storage.location import Location
from tests.support.prepare import files_under, run_prepare, stored

AS_BYTES = {"features": {"image": Column("image")}, "prefetch_files": "image"}


@pytest.fixture
def images(tmp_path):
    paths = [tmp_path / f"[{number}] é*.png" for number in range(50)]
    for number, path in enumerate(paths):
        path.write_bytes(bytes([number]) * number)
    return paths


def pointing(*paths):
    return pa.table({"image": [path and str(path) for path in paths], "n": range(len(paths))})


def test_features_get_the_bytes_in_order_from_several_tasks(workspace, source, images, monkeypatch):
    monkeypatch.setattr(chunks, "MIN_CHUNK_FILES", 16)
    monkeypatch.setattr(files, "_BATCH_BYTES", 100)
    features = {"image": Column("image"), "x": Numeric("n")}
    dataset = source(train=pointing(*images, None, f"file://{images[1]}"))
    result = run_prepare(workspace, dataset, features=features, prefetch_files=["image"])
    assert stored(result)["image"] == [*([n] * n for n in range(50)), [], [1]]
    assert len(open_dataset(result).files()) == 3


def test_a_dict_keeps_the_uris_and_a_null_stays_null(workspace, source, images):
    def transform(batch):
        assert batch["image"].to_pylist() == [str(images[2]), None]
        assert batch["content"].to_pylist() == [b"\2\2", None]
        return {"n": batch["n"]}

    dataset = source(train=pointing(images[2], None))
    result = run_prepare(workspace, dataset, transform=transform, prefetch_files={"content": "image"})
    assert stored(result) == {"n": [0, 1]}


def test_files_are_read_together_and_not_far_ahead(images, monkeypatch):
    together, read = threading.Barrier(8, timeout=30), []

    def content(file):
        read.append(file)
        if len(read) <= 8:
            together.wait()
        return bytes(100)

    monkeypatch.setattr(files, "_read_file", content)
    monkeypatch.setattr(files, "_BATCH_BYTES", 1000)
    batches = files.FileColumns({"image": "image"}, {}).with_files(pointing(*images * 20).to_batches())
    assert next(batches).num_rows == 10
    batches.close()
    assert len(read) <= 20 + files.THREADS


def test_one_large_file_slows_only_its_neighbours(images, monkeypatch):
    monkeypatch.setattr(files, "_IN_FLIGHT_BYTES", 64)
    fetcher = files._Fetcher(files.FileColumns({"image": "image"}, {}), threading.Event())
    at_once = []
    for path in [images[40], *[images[1]] * 64]:
        fetcher._read("image", str(path))
        at_once.append(fetcher._at_once())
    assert at_once == [2] * 64 + [files.THREADS]


@pytest.fixture(scope="module")
def presigned():
    """Fetches a URL that the server answers with this status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(int(self.path[1:4]))
            self.send_header("Content-Length", "0")
            self.end_headers()

    def fetch(status):
        rows = pointing(f"http://127.0.0.1:{server.server_port}/{status}.png?Signature=s3cret")
        [batch] = files.FileColumns({"image": "image"}, {}).with_files(rows.to_batches())
        return batch["image"][0].as_py()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield fetch
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (403, ConfigurationError, "sign it again"),
        (404, DataError, "is missing"),
        (410, DataError, "HTTP 410"),
        (503, ConnectionError, "Cannot reach"),
    ],
)
def test_a_failing_url_is_named_without_its_query(presigned, monkeypatch, status, kind, message):
    monkeypatch.setenv("AIRFLOW_TORCH_RETRY_SECONDS", "0")
    with pytest.raises(kind, match=rf"Column 'image' .*/{status}\.png") as caught:
        presigned(status)
    assert message in str(caught.value)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_an_empty_file_over_http_is_empty(presigned):
    assert presigned(416) == b""


def test_a_changed_or_lost_file_is_never_reused(workspace, source, images):
    dataset = source(train=pointing(images[1]))
    assert [run_prepare(workspace, dataset, **AS_BYTES)["reused"] for _ in range(2)] == [False, True]
    before = images[1].stat()
    images[1].write_bytes(b"\7")
    os.utime(images[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stored(run_prepare(workspace, dataset, **AS_BYTES)) == {"image": [[7]]}
    images[1].unlink()
    with pytest.raises(DataError, match=r"'image' points to .*\[1\] é\*.png, which is missing"):
        run_prepare(workspace, dataset, **AS_BYTES)


def test_rows_that_came_from_a_remote_source_name_no_local_file(workspace, source, images):
    folder = Location.parse(source(train=pointing(images[1])))
    replace(Manifest.read(folder), details={"remote_source": True}).write(folder)
    with pytest.raises(AirflowFailException, match="prefetch_folders"):
        run_prepare(workspace, folder.uri, **AS_BYTES)
    allowed = run_prepare(workspace, folder.uri, prefetch_folders=images[1].parent, **AS_BYTES)
    assert stored(allowed) == {"image": [[1]]}


def test_an_identical_rebuild_from_files_has_the_same_fingerprint(workspace, source, images):
    dataset = source(train=pointing(images[1]))
    first, same = (run_prepare(workspace, dataset, reuse=False, **AS_BYTES) for _ in range(2))
    images[1].write_bytes(b"\7")
    other = run_prepare(workspace, dataset, reuse=False, **AS_BYTES)
    assert first["fingerprint"] == same["fingerprint"] != other["fingerprint"]


@pytest.mark.parametrize(
    ("name", "message"), [("{}", "not a file"), ("a.png", "absolute"), ("", "absolute"), ("{}/big", "larger")]
)
def test_a_bad_path_is_named(workspace, source, tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 5)
    (tmp_path / "big").write_bytes(bytes(6))
    with pytest.raises(DataError, match=message):
        run_prepare(workspace, source(train=pointing(name.format(tmp_path))), **AS_BYTES)
    assert not files_under(workspace)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("imag", "Did you mean 'image'"),
        ("n", "as text"),
        ({"n": "image"}, "column of that name"),
        ({"other": "image"}, "no feature reads"),
        ([1], "must be a column's name"),
    ],
)
def test_a_bad_argument_fails_without_retries(workspace, source, argument, message):
    with pytest.raises(AirflowFailException, match=message):
        run_prepare(
            workspace, source(train=pointing("/a")), features={"n": Column("n")}, prefetch_files=argument
        )
