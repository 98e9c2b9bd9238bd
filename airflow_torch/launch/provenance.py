"""What only the task knows of where a model comes from, and the secrets that must stay out of it."""

import hashlib
import io
import re
import zipfile
from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from airflow_torch.inference.provenance import describe_dataset
from airflow_torch.launch.attempt import PreparedAttempt
from airflow_torch.launch.task import AirflowTask
from airflow_torch.masking import mask_data, text_masker
from airflow_torch.node.job import JobSpec
from airflow_torch.packaging.call import CALL_NAME
from airflow_torch.storage.hashing import digest

if TYPE_CHECKING:
    from airflow_torch.datasets.dataset import Dataset

# They travel in one environment variable, which holds 128 KiB.
_MOST_SECRET_CHARACTERS = 32_000
_MOST_DATASET_CHARACTERS = 48_000
_MOST_DESCRIBED_CHARACTERS = 16_000  # no report has room for more


def task_provenance(
    prepared: PreparedAttempt, datasets: Mapping[str, "Dataset"], task: AirflowTask
) -> dict[str, Any]:
    described = [describe_dataset(name, one.uri, one.manifest) for name, one in datasets.items()]
    with zipfile.ZipFile(io.BytesIO(prepared.bundle)) as archive:
        # A function has a fingerprint there. Its pickles also hold its arguments.
        names = sorted(name for name in set(archive.namelist()) if not name.endswith(("/", ".pickle")))
        code = digest([[name, hashlib.sha256(archive.read(name)).hexdigest()] for name in names])
    run = {"dag": task.dag_id, "run": task.run_id, "task": task.task_id, "map_index": task.map_index}
    return {
        "airflow": {**run, "try": task.watcher.try_number},
        "code": code,
        "datasets": _first(described, _MOST_DATASET_CHARACTERS),
    }


def describe_job(job: JobSpec, parameters: Mapping[str, str]) -> dict[str, Any]:
    """What the tab says that a job trains, also in a try that attaches to it after a deploy."""
    datasets = [
        {key: one[key] for key in ("name", "uri", "fingerprint", "rows")}
        for one in job.settings.provenance["datasets"]
    ]
    description = {
        "settings": dict(_first(list(parameters.items()), _MOST_DESCRIBED_CHARACTERS)),
        "datasets": _first(datasets, _MOST_DESCRIBED_CHARACTERS),
        "parent": job.settings.start_from,
    }
    return mask_data(description, text_masker(job.settings.secrets))


def known_secrets(prepared: PreparedAttempt, of_function: list[str], task: AirflowTask) -> list[str]:
    """What Airflow would mask in the program's arguments, its environment, and a function's globals."""
    program, texts = prepared.program, []
    with zipfile.ZipFile(io.BytesIO(prepared.bundle)) as archive:
        if (name := f"{program.target}/{CALL_NAME}") in archive.namelist():
            texts = [text.decode() for text in set(re.findall(rb"[ -~]{5,10000}", archive.read(name)))]
    # Airflow takes TOKENIZER for a secret's name. A rank tells a token from a tokenizer by itself.
    named = {name: value for name, value in program.env.items() if "token" not in name.lower()}
    found = task.secrets_in_env_and_args(named, [*program.args, *program.env.values(), *texts])
    return _first(sorted({*found, *of_function}, key=lambda text: (len(text), text)), _MOST_SECRET_CHARACTERS)


def _first(items: list[Any], most_characters: int) -> list[Any]:
    sizes = accumulate(len(ascii(item)) for item in items)
    return [item for item, size in zip(items, sizes, strict=True) if size <= most_characters]
