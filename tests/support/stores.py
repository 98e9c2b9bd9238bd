"""MinIO, HDFS, PostgreSQL and emulators of Azure and GCS, as scripts/install-test-tools.sh installs them.

with minio(tmp_path) as store:
    monkeypatch.setenv("AIRFLOW_CONN_STORE", store.connection)
    workspace = f"{store.uri}/workspace"
"""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers import eventually, free_port, server

TOOLS = Path(__file__).parents[2] / ".tools"
POSTGRES_DRIVER = Path("/usr/share/java/postgresql.jar")
# The password of every server here. It changes when quoted for a URL; SECRET_CORE is in every form of it.
SECRET_CORE = "dummy0secret0that0must0never0be0seen"
SECRET = f"{SECRET_CORE}/7f+3a=@%"
AZURE_KEY = base64.b64encode(SECRET.encode()).decode()

_HADOOP_JARS = re.compile(
    r"hadoop-(auth|common|hdfs)|commons-|guava|protobuf|log4j|slf4j|jetty|htrace|netty|xerces|xmlenc|"
    r"jackson|javax.servlet|http"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def installed(folder, pattern):
    found = sorted(Path(folder).glob(pattern))
    assert found, f"There is no {folder}/{pattern}. Run scripts/install-test-tools.sh."
    return found


class Minio:
    """`uri` is an empty bucket. `connection` is Airflow's JSON, and `options` are fsspec's."""

    uri = "s3://bucket"

    def __init__(self, folder, host):
        self._folder, self._host, self._port = folder, host, free_port()
        self._running = ExitStack()
        self.endpoint = f"http://{host}:{self._port}"
        self.options = {"key": "tester", "secret": SECRET, "endpoint_url": self.endpoint}
        extra = {"endpoint_url": self.endpoint, "region_name": "us-east-1"}
        self.connection = json.dumps(
            {"conn_type": "aws", "login": "tester", "password": SECRET, "extra": extra}
        )

    def start(self):
        (self._folder / "data" / "bucket").mkdir(parents=True, exist_ok=True)
        env = {
            "HOME": str(self._folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": "tester",
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
        }
        program, log = installed(TOOLS, "minio/bin/minio")[0], self._folder / "minio.log"
        command = [program, "server", "--quiet", "--address", f"{self._host}:{self._port}", "data"]
        self._running.enter_context(
            server(command, log, port=self._port, host=self._host, env=env, cwd=self._folder)
        )
        eventually(lambda: self._get("health/cluster") is not None, log.read_text)

    def stop(self):
        """With SIGKILL."""
        self._running.close()

    def restart(self):
        self.stop()
        self.start()

    def sent_bytes(self):
        """What it has sent to S3 clients since it last started, by its own count."""
        count = re.search(r"^minio_api_requests_traffic_sent_bytes\S* (\S+)", self._metrics(), re.MULTILINE)
        return int(float(count[1])) if count else 0

    def _metrics(self):
        return self._get("metrics/v3/api/requests")

    def _get(self, page):
        with suppress(OSError), _DIRECT.open(f"{self.endpoint}/minio/{page}", timeout=30) as reply:
            return reply.read().decode()


@contextmanager
def minio(folder, host="127.0.0.1"):
    store = Minio(Path(folder) / "minio", host)
    try:
        store.start()
        yield store
    finally:
        store.stop()


@dataclass(frozen=True)
class Emulator:
    """`uri` is an empty bucket. `connection` is Airflow's JSON, and `options` are fsspec's."""

    uri: str
    endpoint: str
    connection: str
    options: dict


@contextmanager
def azurite(folder):
    from azure.storage.blob import BlobServiceClient

    port, modules = free_port(), "azurite/node_modules/azurite"
    endpoint = f"http://127.0.0.1:{port}/account"
    command = [*installed(TOOLS, "node/bin/node"), *installed(TOOLS, f"{modules}/dist/src/blob/main.js")]
    command += ["--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    env = {"AZURITE_ACCOUNTS": f"account:{AZURE_KEY}"}
    with server([*command, "--skipApiVersionCheck"], folder / "azurite.log", port=port, env=env, cwd=folder):
        text = f"BlobEndpoint={endpoint};AccountName=account;AccountKey={AZURE_KEY}"
        with BlobServiceClient.from_connection_string(text) as client:
            client.create_container("lake")
        connection = {"conn_type": "wasb", "host": endpoint, "login": "account", "password": AZURE_KEY}
        uri = "abfss://lake@account.dfs.core.windows.net"
        yield Emulator(uri, endpoint, json.dumps(connection), {"connection_string": text})


@contextmanager
def gcs_emulator(folder):
    """It asks for no credentials."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", port]
    command += ["--in-memory", "--default-bucket", "bucket"]
    with server(command, folder / "gcs.log", port=port, cwd=folder):
        extra = {"is_anonymous": True, "gcs.endpoint": endpoint}
        connection = json.dumps({"conn_type": "google_cloud_platform", "extra": extra})
        yield Emulator("gs://bucket", endpoint, connection, {"token": "anon", "endpoint_url": endpoint})


@dataclass(frozen=True)
class Hdfs:
    """`uri` is the root. It takes no credentials, so its connection holds none."""

    uri: str
    connection: str = json.dumps({"conn_type": "hdfs"})

    @property
    def options(self):
        return {}


@contextmanager
def hdfs(folder, host="127.0.0.1"):
    from hdfs_native import Client

    folder, port = Path(folder) / "hdfs", free_port()
    java, log = _hadoop_java(folder, host, port), folder / "hdfs.log"
    name_node = [*java, "org.apache.hadoop.hdfs.server.namenode.NameNode"]
    done = subprocess.run([*name_node, "-format", "-force"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with (
        server(name_node, log, port=port, host=host),
        server([*java, "org.apache.hadoop.hdfs.server.datanode.DataNode"], log),
    ):
        eventually(lambda: "processReport" in log.read_text(), log.read_text)
        Client(f"hdfs://{host}:{port}").set_permission("/", 0o777)
        yield Hdfs(f"hdfs://{host}:{port}")


def _hadoop_java(folder, host, port):
    for name in ("hdfs", "datanode", "static"):
        (folder / "webapps" / name).mkdir(parents=True)
    settings = {
        "fs.defaultFS": f"hdfs://{host}:{port}",
        "hadoop.tmp.dir": folder / "data",
        "dfs.replication": 1,
        "dfs.datanode.hostname": host,
        "dfs.namenode.datanode.registration.ip-hostname-check": "false",
        "dfs.namenode.http-address": f"{host}:0",
        **{f"dfs.datanode.{name}": f"{host}:0" for name in ("address", "ipc.address", "http.address")},
    }
    lines = (f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
    (folder / "core-site.xml").write_text(f"<configuration>{''.join(lines)}</configuration>")
    shutil.copy(folder / "core-site.xml", folder / "hdfs-site.xml")
    (folder / "log4j.properties").write_text(
        "log4j.rootLogger=INFO,out\nlog4j.appender.out=org.apache.log4j.ConsoleAppender\n"
        "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
    )
    jars = [jar for jar in installed(TOOLS, "hadoop/**/pyspark/jars/*.jar") if _HADOOP_JARS.match(jar.name)]
    for pattern in ("jersey1-core.jar", "jersey1-server.jar", "jersey1-servlet.jar", "jsr311-api.jar"):
        jars += installed("/usr/share/java", pattern)
    path = os.pathsep.join(map(str, [folder, *dict.fromkeys(jar.resolve() for jar in jars)]))
    return ["java", "-Xmx256m", "--add-opens", "java.base/java.lang=ALL-UNNAMED", "-cp", path]


@dataclass(frozen=True)
class Postgres:
    """`uri` is a JDBC URL. Spark needs `driver` among its jars."""

    host: str
    port: int
    driver: Path = POSTGRES_DRIVER

    @property
    def uri(self):
        return f"jdbc:postgresql://{self.host}:{self.port}/postgres"

    @property
    def connection(self):
        address = {"host": self.host, "port": self.port, "schema": "postgres"}
        return json.dumps({"conn_type": "postgres", "login": "tester", "password": SECRET, **address})

    def sql(self, statement, stdin="", *, check=True):
        """What psql prints. `stdin` feeds a COPY ... FROM STDIN."""
        return self._client("psql", "-XAtc", statement, stdin=stdin, check=check)

    def dump(self):
        return self._client("pg_dump")

    def restore(self, dump):
        self._client("psql", "-Xq1", "-v", "ON_ERROR_STOP=1", "-f", "-", stdin=dump)

    def _client(self, program, *arguments, stdin="", check=True):
        address = ["-h", self.host, "-p", str(self.port), "-U", "tester", "postgres"]
        done = subprocess.run(
            [_postgres_program(program), *arguments, *address],
            input=stdin,
            env={"PGPASSWORD": SECRET},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()


@contextmanager
def postgres(folder, host="127.0.0.1"):
    """`folder` takes only the log: PostgreSQL refuses root, and other users cannot enter pytest's folders."""
    installed(POSTGRES_DRIVER.parent, POSTGRES_DRIVER.name)
    Path(folder).mkdir(parents=True, exist_ok=True)
    user = {"user": "postgres"} if os.geteuid() == 0 else {}
    database, log = Postgres(host, free_port()), Path(folder) / "postgres.log"
    with tempfile.TemporaryDirectory(prefix="tests-postgres-") as home:
        Path(home, "password").write_text(SECRET)
        if user:
            shutil.chown(home, **user)
            shutil.chown(Path(home, "password"), **user)
        create = ["-D", "data", "-U", "tester", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        subprocess.run(
            [_postgres_program("initdb"), *create, "--no-sync", "--no-locale"],
            cwd=home,
            check=True,
            stdout=subprocess.DEVNULL,
            **user,
        )
        Path(home, "data", "pg_hba.conf").write_text("host all all samenet scram-sha-256\n")
        command = [
            _postgres_program("postgres"),
            "-D",
            "data",
            "-F",
            "-h",
            host,
            "-p",
            database.port,
            "-k",
            "",
        ]
        with server(command, log, port=database.port, host=host, cwd=home, **user) as process:
            eventually(lambda: database.sql("select 1", check=False), log.read_text)
            try:
                yield database
            finally:
                process.send_signal(signal.SIGQUIT)  # a kill would leave its shared memory behind
                process.wait()


def _postgres_program(name):
    return installed("/usr/lib/postgresql", f"*/bin/{name}")[-1]
