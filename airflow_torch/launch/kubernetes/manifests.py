"""The Job, the Service and the Secret of a training. All are pure functions."""

import base64
import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.kubernetes.settings import CONTAINER, KubernetesSettings
from airflow_torch.node import bootstrap
from airflow_torch.node.delivery import VARIABLE
from airflow_torch.node.kubernetes import REPLACE_ME
from airflow_torch.storage.hashing import digest

Manifest = dict[str, Any]

GPU = "nvidia.com/gpu"
JOB_LABEL = "airflow-torch/job"
# A Job is made suspended, since what it owns can only come after it. This marks that all is there.
SUBMITTED = "airflow-torch/submitted"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KILLED = (137, 255)  # by SIGKILL, or with a node that has rebooted
_PACKAGE_FOLDER = "/run/airflow-torch"
_UPLOAD_SECONDS = 60
_TTL_SECONDS = 3600
_MOST_KILLED_PODS = 100


@dataclass(frozen=True)
class JobShape:
    name: str
    task_ids: Mapping[str, Any]
    nnodes: int
    gpus_per_node: int
    grace_period: float
    python: str | None


def job_manifest(
    shape: JobShape, settings: KubernetesSettings, *, must_be_non_root: bool = False
) -> Manifest:
    metadata, pod = _metadata(shape), _pod_spec(shape, settings, must_be_non_root)
    theirs = settings.pod["metadata"]
    pod_metadata = {key: {**(theirs.get(key) or {}), **metadata[key]} for key in ("labels", "annotations")}
    # A mesh's proxy would stand between the ranks, and keep the pod from ending.
    pod_metadata["labels"].setdefault("sidecar.istio.io/inject", "false")
    if settings.queue:
        metadata["labels"][QUEUE_LABEL] = settings.queue
    steps = [one["name"] for one in pod["initContainers"] if one.get("restartPolicy") != "Always"]
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        _exit_rule("Ignore", CONTAINER, "In", [REPLACE_ME]),
        # An error of the script is for Airflow to retry. A pod that was deleted by force is replaced.
        *(
            _exit_rule("FailJob", name, "NotIn", sorted([*KILLED, REPLACE_ME]))
            for name in [CONTAINER, *steps]
        ),
    ]
    spec = {
        "suspend": True,
        "completionMode": "Indexed",
        "completions": shape.nnodes,
        "parallelism": shape.nnodes,
        "backoffLimit": _MOST_KILLED_PODS,
        "podFailurePolicy": {"rules": rules},
        "podReplacementPolicy": "Failed",  # not while the old one is saving
        "ttlSecondsAfterFinished": _TTL_SECONDS,
        "template": {"metadata": pod_metadata, "spec": pod},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def start_patch(settings: KubernetesSettings) -> Manifest:
    """Kueue starts the jobs of its queues itself."""
    return {
        "metadata": {"annotations": {SUBMITTED: "true"}},
        "spec": {} if settings.queue else {"suspend": False},
    }


def service_manifest(shape: JobShape, job_uid: str) -> Manifest:
    """Gives the pods names in the cluster's DNS."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB_LABEL: shape.name}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _owned(shape, job_uid), "spec": spec}


def secret_manifest(shape: JobShape, job_uid: str, job_text: str, package: bytes) -> Manifest:
    """`job_text` is from `delivery.send_job`."""
    contents = {"job": job_text.encode(), "package.zip": package}
    data = {name: base64.b64encode(content).decode() for name, content in contents.items()}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": _owned(shape, job_uid),
        "immutable": True,
        "data": data,
    }


def label_value(text: Any) -> str:
    """Valid for any text. Different texts stay different."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", text := str(text)).strip("_.-")
    return text if safe == text and len(text) <= 63 else f"{safe[:54]}-{digest(text)[:8]}".lstrip("-")


def _metadata(shape: JobShape) -> Manifest:
    ids = {f"airflow-torch/{name}": str(value) for name, value in shape.task_ids.items() if value != -1}
    labels = {name: label_value(value) for name, value in ids.items()}
    labels |= {"app.kubernetes.io/managed-by": "airflow-torch", JOB_LABEL: shape.name}
    return {"name": shape.name, "labels": labels, "annotations": ids}


def _owned(shape: JobShape, job_uid: str) -> Manifest:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": shape.name, "uid": job_uid}
    return {**_metadata(shape), "ownerReferences": [owner]}


def _exit_rule(action: str, container: str, operator: str, codes: list[int]) -> Manifest:
    return {
        "action": action,
        "onExitCodes": {"containerName": container, "operator": operator, "values": codes},
    }


def _pod_spec(shape: JobShape, settings: KubernetesSettings, must_be_non_root: bool) -> Manifest:
    theirs, container = settings.pod["spec"], _container(shape, settings)
    package = {"secretName": shape.name, "items": [{"key": "package.zip", "path": "package.zip"}]}
    volumes = [{"name": "airflow-torch", "secret": package}]
    if {"name": "airflow-torch-shm", "mountPath": "/dev/shm"} in container["volumeMounts"]:
        volumes.append({"name": "airflow-torch-shm", "emptyDir": {"medium": "Memory"}})
    security = {"seccompProfile": {"type": "RuntimeDefault"}} | (
        {"runAsNonRoot": True} if must_be_non_root else {}
    )
    grace = math.ceil(shape.grace_period) + _UPLOAD_SECONDS
    # As Kubernetes' own sidecars, they end with our container. Otherwise the pod never would.
    sidecars = [{**one, "restartPolicy": "Always"} for one in settings.sidecars]
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        **theirs,
        "restartPolicy": "Never",
        "subdomain": shape.name,
        "terminationGracePeriodSeconds": max(grace, theirs.get("terminationGracePeriodSeconds") or 0),
        "securityContext": security | (theirs.get("securityContext") or {}),
        "initContainers": [*(theirs.get("initContainers") or []), *sidecars],
        "containers": [container],
        "volumes": [*(theirs.get("volumes") or []), *volumes],
    }


def _container(shape: JobShape, settings: KubernetesSettings) -> Manifest:
    theirs = settings.container
    if "image" not in theirs:
        raise ConfigurationError("Kubernetes needs an image, with Python and torch. Pass image=.")
    given = theirs.get("resources") or {}
    asked = dict(settings.resources)
    is_sliced = any(re.match(r"nvidia\.com/(mig-|gpu\.)", name) for name in given.get("limits") or ())
    if shape.gpus_per_node and not is_sliced:
        asked[GPU] = str(shape.gpus_per_node)
    mounts = [*(theirs.get("volumeMounts") or [])]
    if not any(mount.get("mountPath") == "/dev/shm" for mount in mounts):  # the default is 64 MB
        mounts.append({"name": "airflow-torch-shm", "mountPath": "/dev/shm"})
    security = theirs.get("securityContext") or {}
    restricted = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    source = {"secretKeyRef": {"name": shape.name, "key": "job"}}
    command = [
        shape.python or "python3",
        "-c",
        inspect.getsource(bootstrap),
        f"{_PACKAGE_FOLDER}/package.zip",
    ]
    return {
        **{key: value for key, value in theirs.items() if key != "args"},
        "name": CONTAINER,
        # Kubernetes would fill in $(NAME).
        "command": [
            part.replace("$", "$$") for part in [*command, "airflow_torch.node.kubernetes", shape.name]
        ],
        "env": [*(theirs.get("env") or []), {"name": VARIABLE, "valueFrom": source}],
        "resources": given | {part: (given.get(part) or {}) | asked for part in ("requests", "limits")},
        "securityContext": security if security.get("privileged") else restricted | security,
        "volumeMounts": [*mounts, {"name": "airflow-torch", "mountPath": _PACKAGE_FOLDER, "readOnly": True}],
    }
