"""Says what keeps a Job's pods from running, or has ended them, in the cluster's own words."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from airflow_torch.errors import AirflowTorchError, ConfigurationError, NodeLostError, OutOfMemoryError
from airflow_torch.launch.kubernetes.manifests import KILLED, Manifest
from airflow_torch.launch.kubernetes.settings import CONTAINER
from airflow_torch.node.bootstrap import REFUSAL
from airflow_torch.node.kubernetes import FAIL_JOB, REPLACE_ME

_PULL = ("ErrImagePull", "ImagePullBackOff")
_WRONG = ("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError", "CreateContainerError")
_MAY_PASS = re.compile(
    r"time(d )?out|deadline|\b(429|50\d)\b|too many|rate limit|EOF|reset|calling webhook", re.I
)
_QUOTA = re.compile(r"requested: (\S+), used: \S+, limited: (\S+)")
# The kubelet tries three pulls in this time, and a Secret that is made just after its Job has come.
_PULL_SECONDS = 40
_MISSING_SECONDS = 20


class Obstacle(NamedTuple):
    text: str
    since: float
    error: type[AirflowTorchError] | None = None  # once it has lasted for `patience`
    patience: float = 0
    takes_room: bool = False  # it ends when the cluster has room, so `slot_timeout` applies


def pod_obstacle(pod: Manifest, warning_about: Callable[[Manifest, str], str]) -> Obstacle:
    """Of a pod whose container has not started. `warning_about` gives its latest warning with a word."""
    name, status = f"Pod {pod['metadata']['name']}", pod["status"]
    since = seconds(status.get("startTime") or pod["metadata"]["creationTimestamp"])
    error: type[AirflowTorchError] | None
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            words = condition.get("message", condition.get("reason", ""))
            is_missing = re.search(r"persistentvolumeclaim \S+ not found", words)
            error = ConfigurationError if is_missing else None
            return Obstacle(f"{name} cannot be scheduled: {words}", since, error, _MISSING_SECONDS, True)
    for state in (one["state"].get("waiting", {}) for one in _containers(pod)):
        if (reason := state.get("reason")) in _PULL:
            words = warning_about(pod, "pull") or state.get("message", "")
            error = NodeLostError if _MAY_PASS.search(words) else ConfigurationError
            return Obstacle(f"{name} cannot pull its image: {words}", since, error, _PULL_SECONDS)
        if reason in _WRONG:
            text = f"{name} cannot start ({reason}): {state.get('message')}"
            error = NodeLostError if _MAY_PASS.search(text) else ConfigurationError
            return Obstacle(text, since, error, _MISSING_SECONDS)
    if words := warning_about(pod, ""):
        error = (
            ConfigurationError
            if re.search(r"MountVolume.*(not found|non-existent|check failed)", words)
            else None
        )
        return Obstacle(f"{name} cannot start yet: {words}", since, error, _MISSING_SECONDS, True)
    return Obstacle(f"{name} is starting.", since)


def creation_obstacle(warning: str, since: float, nnodes: int) -> Obstacle:
    """`warning` is the Job's, that it cannot create a pod. The names in those change with each attempt."""
    from kubernetes.utils import parse_quantity

    text = "The Job cannot create its pods: " + re.sub(r'^.*?pods "[^"]*" is forbidden: ', "", warning)
    if quota := _QUOTA.search(warning):
        asked, limits = (dict(item.split("=") for item in part.split(",")) for part in quota.groups())
        is_hopeless = any(
            nnodes * parse_quantity(asked[name]) > parse_quantity(limits[name]) for name in asked
        )
    else:
        is_hopeless = not _MAY_PASS.search(warning)
    return Obstacle(text, since, ConfigurationError if is_hopeless else None, 5, True)


def pod_failure(pod: Manifest, log_of: Callable[[Manifest, str], str]) -> AirflowTorchError | None:
    """None for a pod that runs, or was only disrupted, or whose agent has told the rest."""
    name, status = f"Pod {pod['metadata']['name']}", pod["status"]
    steps = {
        one["name"] for one in pod["spec"].get("initContainers", ()) if one.get("restartPolicy") != "Always"
    }
    for container in (one for one in _containers(pod) if one["name"] in {CONTAINER, *steps}):
        ended = container["state"].get("terminated") or {"exitCode": 0}
        code, reason = ended["exitCode"], ended.get("reason")
        if reason == "OOMKilled" and code not in (0, REPLACE_ME):
            return OutOfMemoryError(f"{name} was OOMKilled. Raise memory_per_node, or lower the batch size.")
        if reason in ("StartError", "ContainerCannotRun"):
            return ConfigurationError(
                f"{name} cannot start its container: {ended.get('message')}\nThe image needs python3 on its "
                "PATH, or the operator's python must name one."
            )
        if code not in (0, KILLED, REPLACE_ME, FAIL_JOB):
            log = log_of(pod, container["name"])
            if refusal := re.search(f"{re.escape(REFUSAL)} (.*)", log):
                return ConfigurationError(f"{name} cannot run: {refusal[1]}")
            return NodeLostError(f"{name} ended: {container['name']} exited with {code}. Its log:\n{log}")
    if (
        status.get("phase") == "Failed"
        and status.get("reason") == "Evicted"
        and "exceeds" in status["message"]
    ):
        return NodeLostError(f"{name} was evicted: {status['message']}")  # its replacement would be too
    return None


def fails_job(pod: Manifest) -> bool:
    """By the Job's failure policy, which Kubernetes applies a moment later."""
    codes = (
        one["state"].get("terminated", {}).get("exitCode", 0)
        for one in pod["status"].get("containerStatuses", ())
    )
    return (
        any(code not in (0, KILLED, REPLACE_ME) for code in codes)
        and "deletionTimestamp" not in pod["metadata"]
    )


def is_running(pod: Manifest) -> bool:
    return any(one["name"] == CONTAINER and "running" in one["state"] for one in _containers(pod))


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _containers(pod: Manifest) -> list[dict[str, Any]]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
