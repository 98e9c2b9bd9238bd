"""A connection's credentials reach its own server and no other. Every server here is on loopback."""

import json
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import unquote

import pyarrow as pa
import pytest

from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections.storage import storage_credentials
from airflow_torch.prepare.files import FileColumns
from airflow_torch.storage.credentials import locate
from tests.support.stores import SECRET_CORE as SECRET

HEADERS = {"Authorization": f"Bearer {SECRET}", "X-Api-Key": SECRET}
TOKEN = {"token": SECRET}


class RedirectHandler(BaseHTTPRequestHandler):
    """`/to/<url>` redirects."""

    def do_GET(self):
        self.server.requests.append(f"{self.path} {self.headers}")
        target = unquote(self.path.partition("/to/")[2])
        self.send_response_only(302 if target else 200)
        self.send_header("Location", target)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"ok")

    def do_HEAD(self):
        self.do_GET()


class FtpLoginHandler(StreamRequestHandler):
    """As much of FTP as a login takes."""

    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            self.server.requests.append(line.decode())
            self.wfile.write(b"331 password\r\n" if line.startswith(b"USER") else b"230 done\r\n")


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run([*command.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


@pytest.fixture
def serve(tls):
    def serve(scheme="http"):
        kind, handler = (
            (ThreadingTCPServer, FtpLoginHandler)
            if scheme == "ftp"
            else (ThreadingHTTPServer, RedirectHandler)
        )
        server = stack.enter_context(kind(("127.0.0.1", 0), handler))
        server.requests, server.port, server.daemon_threads = [], server.server_address[1], True
        server.url = f"{scheme}://127.0.0.1:{server.port}"
        if scheme == "https":
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def credentials(monkeypatch):
    def credentials(connection):
        text = (
            connection if isinstance(connection, str) else json.dumps({"conn_type": "generic", **connection})
        )
        monkeypatch.setenv("AIRFLOW_CONN_C", text)
        return json.loads(json.dumps(storage_credentials("c")))  # as they travel to a node

    return credentials


def has_secret(server):
    """For each request."""
    return [SECRET in request for request in server.requests]


@pytest.mark.parametrize(
    "connection",
    [
        lambda own: {
            "host": "127.0.0.1",
            "port": own.port,
            "extra": {"protocol": "http", "headers": HEADERS},
        },
        lambda own: {"host": "127.0.0.1", "port": own.port, "extra": {"headers": HEADERS}},
        lambda own: {"conn_type": "http", "host": own.url, "extra": {"client_kwargs": {"headers": HEADERS}}},
        lambda own: {"extra": {"http": {"hosts": [own.url], "headers": HEADERS}, "gcs": TOKEN}},
        lambda own: f"{own.url}/?headers={json.dumps(HEADERS)}",
    ],
    ids=["form", "no protocol", "url as host", "by protocol", "uri"],
)
def test_a_second_server_that_a_row_names_gets_no_header(serve, credentials, connection):
    own, other = serve(), serve()
    urls = [f"{own.url}/a", f"{other.url}/a", f"http://127.0.0.1@127.0.0.1:{other.port}/a"]
    rows = pa.record_batch({"image": urls})
    [batch] = FileColumns({"image": "image"}, credentials(connection(own))).with_files([rows])

    assert batch["image"].to_pylist() == [b"ok"] * 3
    assert (has_secret(own), has_secret(other)) == ([True], [False, False])


@pytest.mark.parametrize("scheme", ["https", "http"])
@pytest.mark.parametrize(
    "options", [{"headers": HEADERS}, {"client_kwargs": {"headers": HEADERS, "cookies": {"id": SECRET}}}]
)
def test_a_redirect_takes_no_header_to_another_server(serve, credentials, scheme, options):
    own, other = serve("https"), serve(scheme)
    known = credentials({"conn_type": "http", "host": own.url, "extra": {"ssl": False, **options}})

    assert locate(f"{own.url}/to/{own.url}/a", known).read_bytes() == b"ok"
    assert [request.count(SECRET) >= len(HEADERS) for request in own.requests] == [True, True]
    moved = locate(f"{own.url}/to/{other.url}/a", known)
    assert (moved.size(), moved.read_bytes(0, 2)) == (2, b"ok")
    assert has_secret(other) == [False, False]
    assert "bytes=0-1" in other.requests[1]


def test_an_ftp_login_goes_only_to_its_server(serve, credentials):
    own, other = serve("ftp"), serve("ftp")
    login = {"login": "me", "password": SECRET}
    known = credentials({"conn_type": "ftp", "host": "127.0.0.1", "port": own.port, **login})
    for server in (own, other):
        locate(f"{server.url}/a", known).check_client()
    assert (has_secret(own), has_secret(other)) == ([False, True], [False, False])


def test_a_webhdfs_token_goes_only_to_its_server(serve, credentials):
    own, other = serve("webhdfs"), serve("webhdfs")
    known = credentials({"conn_type": "webhdfs", "host": "127.0.0.1", "port": own.port, "extra": TOKEN})
    for server in (own, other):
        with suppress(OSError):  # the reply is no JSON
            locate(f"{server.url}/a", known).size()
    assert (has_secret(own), has_secret(other)) == ([True], [False])


@pytest.mark.parametrize(
    ("connection", "own", "others"),
    [
        (
            {"conn_type": "http", "host": "Files.test", "schema": "https", "extra": TOKEN},
            "https://files.test/a https://FILES.test:443/a::b",
            "http://files.test/a http://files.test:443/a https://files.test:8443/a "
            "https://files.test@b.test/a https://b.test/files.test https:///a https://files.test:x/a "
            "https://files.test.b.test/a ftp://files.test/a simplecache::https://files.test/a",
        ),
        (
            {"host": "127.0.0.1", "port": 8443, "extra": {"protocol": "https", **TOKEN}},
            "https://127.0.0.1:8443/a",
            "http://127.0.0.1:8443/a https://127.0.0.1/a",
        ),
        (
            {"host": "files.test", "extra": TOKEN},
            "https://files.test/a sftp://files.test/a",
            "http://files.test/a ftp://files.test/a gs://files.test/a hf://a/b zip://a::https://b.test/c",
        ),
        (
            {"conn_type": "ssh", "host": "files.test", "login": "me", "password": SECRET},
            "sftp://files.test/a ssh://files.test:22/a",
            "sftp://b.test/a sftp://files.test:2222/a sftp://files.test/a::sftp://b.test/a",
        ),
        (
            {"extra": {"protocol": "sftp", "host": "files.test", "port": 2222, "password": SECRET}},
            "sftp://files.test/a sftp://files.test:2222/a sftp:///a",
            "sftp://b.test/a sftp://files.test:22/a",
        ),
        (
            {"extra": {"protocol": "https", "hosts": "a.test, b.test:8443", **TOKEN}},
            "https://a.test/a https://b.test:8443/a",
            "https://b.test/a",
        ),
        (
            {"extra": {"connection_string": f"AccountName=ours;AccountKey={SECRET}"}},
            "abfs://box/a az://box/a abfss://box@ours.dfs.core.windows.net/a",
            "abfs://box@theirs.dfs.core.windows.net/a abfs://theirs.blob.core.windows.net/a gs://box/a",
        ),
        (
            {"conn_type": "hdfs", "host": "ours.test", "port": 8020, "extra": {"hadoop.proxy": "me"}},
            "hdfs://ours.test/a hdfs:///a",
            "hdfs://theirs.test:8020/a",
        ),
        ({"extra": {"protocol": "hdfs", "dfs.nameservices": "ours"}}, "hdfs://ours/a", "https://ours/a"),
        ({"extra": {"protocol": "gcs", **TOKEN}}, "gs://a/b gcs://c/d", "https://a.test/b /a"),
        ({"extra": {"anon": True}}, "gs://a/b https://a.test/b", "/a"),
    ],
)
def test_which_uris_get_the_options(credentials, connection, own, others):
    """Nothing is opened."""
    known = credentials(connection)
    assert [uri for uri in f"{own} {others}".split() if locate(uri, known).options] == own.split()
    assert not any("hosts" in locate(uri, known).options for uri in own.split())


@pytest.mark.parametrize(
    ("extra", "uri", "fix"),
    [
        ({"protocol": "https", "headers": HEADERS}, "https://a.test:8443/b", "host to https://a.test:8443;"),
        ({"sftp": {"password": SECRET}}, "sftp://me@a.test/b", "host to sftp://a.test;"),
        ({"abfs": {"sas_token": SECRET}}, "abfs://b@a.dfs.core.windows.net/c", "host to abfs://a.dfs"),
        (TOKEN, "gs://a/b", 'add "protocol": "gcs"'),
        ({"hosts": 1}, "gs://a/b", "must be a list of addresses"),
    ],
)
def test_a_connection_that_names_no_server_is_refused_with_the_fix(credentials, extra, uri, fix):
    with pytest.raises(ConfigurationError, match=fix) as caught:
        locate(uri, credentials({"extra": extra}))
    assert SECRET not in str(caught.value)
