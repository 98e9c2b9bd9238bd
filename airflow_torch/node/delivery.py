"""Gets a job to nodes that the task cannot speak to, with no secret in the workspace.

The job and its secrets go in one text, by the back end's own means. The code may be large, so it goes through
the workspace, encrypted, and that text has its key and its digest.
"""

import base64
import hashlib
import json
import os
import secrets
import socket
import sys
import time
import zlib
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec

from airflow_torch.errors import ConfigurationError, DamagedDataError, NodeLostError
from airflow_torch.node.bootstrap import LIBRARIES
from airflow_torch.node.job import JobSpec
from airflow_torch.packaging.bundle import pack_package_and_libraries
from airflow_torch.storage.credentials import locate
from airflow_torch.storage.location import Location, store_class
from airflow_torch.storage.retries import ExpiredCredentialsError, StoreUnreachableError, stop_retrying_when
from airflow_torch.workspace.layout import CODE_NAME, JOB_FOLDER, WATCHER_NAME

VARIABLE = "AIRFLOW_TORCH_JOB"
MOST_BYTES = 120_000  # Linux takes no longer variable than 128 KiB
_REACH_SECONDS = 20
_FRESH_SECONDS = 600
_SHARE_IT = (
    "Use a store that all hosts reach, such as s3://, or a folder or volume mounted at one path on all."
)


def pack_for_nodes() -> bytes:
    """For `bootstrap`: this package, and the small libraries that a node may lack."""
    return pack_package_and_libraries(LIBRARIES)


def send_job(job: JobSpec, bundle: bytes) -> str:
    """Stores the code, and returns the value for VARIABLE."""
    key = secrets.token_hex(32)
    fields = {
        "job": asdict(job),
        "key": key,
        "digest": hashlib.sha256(bundle).hexdigest(),
        "sent": time.time(),
    }
    text = base64.b64encode(zlib.compress(json.dumps(fields).encode())).decode()
    if len(text) > MOST_BYTES:
        raise ConfigurationError(
            f"args and env take {len(text):,} bytes when compressed, and a job has room for {MOST_BYTES:,}. "
            "Pass the long values in a file of the code folder."
        )
    _code_file(job).write_bytes(_apply_key(bundle, key))
    return text


@dataclass(frozen=True)
class ReceivedJob:
    job: JobSpec
    key: str = field(repr=False)
    digest: str
    sent: float

    @classmethod
    def take_from_environment(cls) -> "ReceivedJob":
        fields = json.loads(zlib.decompress(base64.b64decode(os.environ.pop(VARIABLE))))
        return cls(**{**fields, "job": JobSpec.from_dict(fields["job"])})

    def check_reach(self) -> None:
        """Raises ConfigurationError if this node cannot use the workspace or a dataset."""
        job, host, began = self.job, socket.gethostname(), time.monotonic()
        folder = locate(job.try_folder, job.storage) / JOB_FOLDER
        places = {f"the workspace ({folder.parent})": folder / WATCHER_NAME}
        for dataset in (locate(uri, job.storage) for uri in job.datasets.values()):
            places[f"the dataset {dataset}"] = dataset
        # The task reached the store as it sent the job. Much later, a failure may be a passing outage.
        is_fresh = time.time() - self.sent < _FRESH_SECONDS
        with stop_retrying_when(lambda: is_fresh and time.monotonic() - began > _REACH_SECONDS):
            for name, place in places.items():
                _check_exists(place, f"The node {host} cannot reach {name}", is_fresh)
            try:
                folder.write_probe().remove()
            except OSError as error:
                raise ConfigurationError(
                    f"The job runs on {host} as user {os.getuid()}, who cannot write to the workspace "
                    f"({error}). Run Airflow and the job as one user, or give both the right."
                ) from None

    def fetch_code(self) -> bytes:
        file = _code_file(self.job)
        bundle = _apply_key(file.read_bytes(), self.key)
        if hashlib.sha256(bundle).hexdigest() != self.digest:
            raise DamagedDataError(f"{file} is not the code that the task stored, so it is not run.")
        return bundle


def _check_exists(place: Location, complaint: str, is_fresh: bool) -> None:
    library = store_class(place.uri).library
    if library and not find_spec(library.module):
        raise ConfigurationError(f"{complaint}. For {sys.executable}, run: pip install {library.package}")
    try:
        is_there = place.exists()
    except (OSError, ConfigurationError) as error:
        may_pass = isinstance(error, ExpiredCredentialsError if is_fresh else StoreUnreachableError)
        raise (NodeLostError if may_pass else ConfigurationError)(f"{complaint}: {error}") from None
    if not is_there:
        raise ConfigurationError(f"{complaint}. {_SHARE_IT}")


def _code_file(job: JobSpec) -> Location:
    return locate(job.try_folder, job.storage) / JOB_FOLDER / CODE_NAME


def _apply_key(content: bytes, key: str) -> bytes:
    """Encrypts or decrypts, with SHAKE as a stream cipher: nodes lack a library. Use a key once."""
    stream = hashlib.shake_256(key.encode()).digest(len(content))
    return (int.from_bytes(content) ^ int.from_bytes(stream)).to_bytes(len(content))
