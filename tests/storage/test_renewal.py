"""Credentials that expire. A node has no Airflow, so it renews them from the JSON that it was given."""

import json
import os
import re
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from itertools import count

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from airflow_torch import RepartitionOperator
from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.connections.storage import storage_credentials
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.location import Location
from airflow_torch.storage.retries import ExpiredCredentialsError
from tests.support.stores import SECRET, SECRET_CORE, TOOLS, installed
from tests.support.web import web

ROLE = "arn:aws:iam::123456789012:role/reader"
LOOPBACK_ONLY = """
import json, sys, time
def check(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        assert host == "127.0.0.1", host
sys.addaudithook(check)
"""


def run(script, given, **env):
    """What the script prints last, as JSON."""
    command = [sys.executable, "-c", f"{LOOPBACK_ONLY}given = json.load(sys.stdin)\n{script}"]
    done = subprocess.run(
        command, input=json.dumps(given), env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def read_on_a_node(uri, credentials, pauses, before="", **env):
    script = f"""{before}
sys.modules["airflow"] = None
from airflow_torch.storage.credentials import locate
file = locate(*given)
print(json.dumps([time.sleep(pause) or file.read_bytes().decode() for pause in {pauses}]))"""
    return run(script, [uri, credentials], **env)


def time_from_now(seconds):
    return f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"


def as_json(**fields):
    return 200, json.dumps(fields).encode(), {"Content-Type": "application/json"}


def forward(request, endpoint):
    """With its Host header, which is signed."""
    server = HTTPConnection(endpoint.removeprefix("http://"))
    server.request(request.command, request.path, request.body, dict(request.headers))
    with server.getresponse() as reply:
        return reply.status, reply.read()


def with_role(endpoint, password=SECRET, **extra):
    extra |= {
        "endpoint_url": endpoint,
        "role_arn": ROLE,
        "service_config": {"sts": {"endpoint_url": endpoint}},
    }
    return {"conn_type": "aws", "login": "tester", "password": password, "extra": extra}


@pytest.fixture(scope="module")
def google_key():
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    return {"type": "service_account", "client_email": "ml@p.iam.test", "private_key": pem}


def test_a_role_has_its_own_rights(s3, bucket, connect):
    (bucket / "a").write_bytes(b"1")
    allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    connection = with_role(s3.endpoint, assume_role_kwargs={"Policy": policy})
    folder = locate(bucket.uri, storage_credentials(connect(connection)))
    assert [entry.location.read_bytes() for entry in folder.files()] == [b"1"]
    with pytest.raises(ConfigurationError, match="is refused: Access Denied"):
        (folder / "b").write_bytes(b"2")


def test_a_role_that_cannot_be_assumed_is_named(s3, bucket, connect):
    folder = locate(bucket.uri, storage_credentials(connect(with_role(s3.endpoint, f"{SECRET}!"))))
    with pytest.raises(ConfigurationError, match=f"Cannot assume the role {ROLE}.*role_arn") as caught:
        folder.exists()
    assert SECRET_CORE not in str(caught.value)


def test_a_node_assumes_its_role_again(s3, bucket, connect):
    (bucket / "a").write_bytes(b"1")
    keys = []

    def expire_soon(request):
        """MinIO's keys last 15 minutes at least."""
        status, body = forward(request, s3.endpoint)
        keys.append(re.search(r"Credential=(\w+)", request.headers["Authorization"])[1])
        return status, re.sub(rb"(?<=<Expiration>)[^<]+", time_from_now(5).encode(), body)

    with web(expire_soon) as url:
        credentials = storage_credentials(connect(with_role(url)))
        assert read_on_a_node(f"{bucket.uri}/a", credentials, [0, 3.1]) == ["1", "1"]
    first, last = (key for key in keys if key != "tester")
    assert first != last


def test_an_expired_token_at_the_start_of_a_task_leaves_it_its_retries(connect, tmp_path):
    reply = b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"
    with web(lambda _: (400, reply)) as url:
        extra = {"endpoint_url": url, "aws_session_token": "an-old-token"}
        conn_id = connect({"conn_type": "aws", "login": "id", "password": SECRET, "extra": extra})
        (tmp_path / "a.csv").write_text("a\n1\n")
        task = RepartitionOperator(
            task_id="t", source=str(tmp_path / "a.csv"), workspace="s3://bucket/w", storage_conn_id=conn_id
        )
        with pytest.raises(ExpiredCredentialsError, match="token has expired"):  # and no AirflowFailException
            task.execute({})
        with pytest.raises(ExpiredCredentialsError):
            locate("s3://bucket/a", storage_credentials(conn_id)).exists()


def test_a_temporary_key_that_minio_no_longer_knows_may_be_tried_again(s3):
    with pytest.raises(ExpiredCredentialsError, match="Renew the session token"):
        Location(f"{s3.uri}/a", s3.options | {"key": "FORGOTTEN", "token": "an-old-token"}).exists()


@pytest.mark.slow
@pytest.mark.parametrize("chain", ["", "first@p.iam.test, last@p.iam.test"])
def test_a_node_renews_a_google_token(connect, google_key, tmp_path, chain):
    numbers = count(1)

    def google(request):
        """gcsfs renews a token that has under five minutes left. A file holds the token that read it."""
        if request.path == "/token":
            return as_json(access_token=f"own{next(numbers)}", expires_in=3600 if chain else 302)
        if request.path == "/last@p.iam.test:generateAccessToken":
            assert json.loads(request.body)["delegates"] == ["first@p.iam.test"]
            return as_json(accessToken=f"borrowed{next(numbers)}", expireTime=time_from_now(302))
        return 200, request.headers["Authorization"].encode()

    with web(google) as url:
        (tmp_path / "key.json").write_text(json.dumps(google_key | {"token_uri": f"{url}/token"}))
        extra = {"key_path": str(tmp_path / "key.json"), "impersonation_chain": chain, "gcs.endpoint": url}
        credentials = storage_credentials(connect({"conn_type": "google_cloud_platform", "extra": extra}))
        (tmp_path / "key.json").unlink()
        iam = (
            "import google.auth.iam\n"
            f"google.auth.iam._build_iam_endpoint = lambda who, *rest: f'{url}/{{who}}:{{rest[-1]}}'"
        )
        tokens = read_on_a_node("gs://bucket/a", credentials, [0, 2.1], iam)
    assert tokens == (["Bearer borrowed2", "Bearer borrowed3"] if chain else ["Bearer own1", "Bearer own2"])


@pytest.mark.slow
def test_a_node_renews_an_azure_token(connect, tmp_path):
    numbers, pem = count(1), tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests"
    command += f" -addext subjectAltName=IP:127.0.0.1 -keyout {pem} -out {pem}"
    subprocess.run(command.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)

    def azure(request):
        if request.path.startswith("/tenant/"):
            assert SECRET_CORE.encode() in request.body
            return as_json(access_token=f"token{next(numbers)}", token_type="Bearer", expires_in=2)
        token = request.headers["Authorization"].encode()
        return 206, token, {"Content-Range": f"bytes 0-{len(token) - 1}/{len(token)}"}

    with web(azure, tls) as url:
        client = {"login": "app", "password": SECRET, "extra": {"tenant_id": "tenant"}}
        credentials = storage_credentials(connect({"conn_type": "wasb", "host": f"{url}/account", **client}))
        env = {"AZURE_AUTHORITY_HOST": url, "SSL_CERT_FILE": str(pem)}
        assert read_on_a_node("az://lake/a", credentials, [0, 2.1], **env) == [
            "Bearer token1",
            "Bearer token2",
        ]


HOOKS = """
from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
from airflow.providers.google.cloud.utils import credentials_provider
from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
from airflow.providers.microsoft.azure.hooks.wasb import WasbHook
from airflow_torch.hooks.connections.storage import storage_credentials
from airflow_torch.storage.credentials import locate
from unittest.mock import patch

def identity(client):
    return [client.url.rstrip("/"), getattr(client.credential, "account_key", None)]

def ours(uri, conn_id):
    return locate(uri, storage_credentials(conn_id))

AwsBaseHook("role", client_type="s3").get_credentials()
ours("s3://bucket/a", "role").read_bytes()
seen = {"federated": ours("s3://bucket/a", "federated").read_bytes().decode()}
with patch.object(credentials_provider, "_SecretManagerClient") as manager:  # it speaks gRPC to Google
    manager().get_secret.return_value = json.dumps(given["key"])
    seen["secret"] = ours("gs://bucket/a", "secret").read_bytes().decode()
hooks = GoogleBaseHook("key").get_credentials()
own = ours("gs://bucket", "key").call_store(lambda store: store.fs.credentials.credentials)
seen["google"] = [[one.signer_email, list(one.scopes), one.sign_bytes(b"").hex()] for one in (hooks, own)]
for name in given["azure"]:
    own = ours("az://lake", name).call_store(lambda store: store.fs.service_client)
    seen[name] = [identity(WasbHook(name).get_conn()), identity(own)]
print(json.dumps(seen))
"""


@pytest.mark.slow
def test_with_the_providers_installed(google_key, tmp_path):
    """Their hooks give what only they can make, and agree with us on the rest."""
    assumed = []

    def cloud(request):
        if request.path == "/token":
            return as_json(access_token="from-the-hook", expires_in=3600)
        if request.command == "GET":
            return 200, (request.headers["X-Amz-Security-Token"] or request.headers["Authorization"]).encode()
        assumed.append(sorted(request.body.decode().split("&")))
        action = re.search(r"Action=(\w+)", request.body.decode())[1]
        keys = {
            "AccessKeyId": "ID",
            "SecretAccessKey": "s",
            "SessionToken": action,
            "Expiration": time_from_now(3600),
        }
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        return 200, f"<R><{action}Result><Credentials>{fields}</Credentials></{action}Result></R>".encode()

    azure = {
        "password": {"login": "ours", "password": "a2V5"},
        "shared": {"host": "ours.blob.core.windows.net", "extra": {"shared_access_key": "a2V5"}},
        "signed": {"extra": {"sas_token": "https://ours.blob.core.windows.net/?sv=1&sig=abc"}},
        "text": {"extra": {"connection_string": "AccountName=ours;AccountKey=a2V5"}},
        "client": {"host": "https://ours.blob.core.windows.net", "login": "app", "password": "s"}
        | {"extra": {"tenant_id": "tenant"}},
    }
    with web(cloud) as url:
        key = google_key | {"token_uri": f"{url}/token", "project_id": "p"}
        (tmp_path / "key.json").write_text(json.dumps(key))
        (tmp_path / "token").write_text("a-web-identity")
        federated = {
            "assume_role_method": "assume_role_with_web_identity",
            "assume_role_with_web_identity_federation": "file",
            "assume_role_with_web_identity_token_file": str(tmp_path / "token"),
        }
        google = {"conn_type": "google_cloud_platform"}
        connections = {
            "role": with_role(url, region_name="eu-west-1", assume_role_kwargs={"ExternalId": "ours"}),
            "federated": with_role(url, region_name="eu-west-1", **federated),
            "secret": google | {"extra": {"key_secret_name": "ml", "gcs.endpoint": url}},
            "key": google | {"extra": {"keyfile_dict": json.dumps(key), "scope": "a,b", "gcs.endpoint": url}},
            **{name: {"conn_type": "wasb", **fields} for name, fields in azure.items()},
        }
        env = {f"AIRFLOW_CONN_{name.upper()}": json.dumps(fields) for name, fields in connections.items()}
        env["PYTHONPATH"] = os.pathsep.join(
            [str(installed(TOOLS, "providers/packages")[0]), str(TOOLS.parent)]
        )
        env["GOOGLE_APPLICATION_CREDENTIALS"] = str(tmp_path / "key.json")
        seen = run(HOOKS, {"key": key, "azure": list(azure)}, **env)

    assert (seen.pop("federated"), seen.pop("secret")) == (
        "AssumeRoleWithWebIdentity",
        "Bearer from-the-hook",
    )
    assert assumed[0] == assumed[1]
    assert {name: own for name, (_, own) in seen.items()} == {
        name: hooks for name, (hooks, _) in seen.items()
    }
