"""Says what keeps a Job's pods from running, or has ended them, in the cluster's own words."""

import re
import time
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
    r"time(d )?out|deadline|\b(429|50\d)\b|too many|rate limit|QPS|EOF|reset"
    "|no space|reserve|calling webhook",
    re.I,
)
_NO_VOLUME = re.compile(r'MountVolume.*((secret|configmap) "[^"]+" not found|non-existent|check failed)')
_QUOTA = re.compile(r"requested: (\S+), used: \S+, limited: (\S+)")
# The kubelet tries three pulls in this time, and a Secret that is made just after its Job has come.
_PULL_SECONDS = 35
_MISSING_SECONDS = 20
# Past the end of a pod's grace period.
_LOST_SECONDS = 60


class Obstacle(NamedTuple):
    text: str
    error: type[AirflowTorchError] | None = None  # once it has lasted for `patience`
    patience: float = _MISSING_SECONDS


def pod_obstacle(pod: Manifest, events_of: Callable[[Manifest], list[Manifest]]) -> Obstacle:
    """Of a pod whose container has not started. `events_of` gives an object's events, the latest last."""
    name = f"Pod {pod['metadata']['name']}"
    if condition := _condition(pod, "PodScheduled", "False"):
        words = condition.get("message", condition.get("reason", ""))
        is_missing = re.search(r"persistentvolumeclaim \S+ not found", words)
        return Obstacle(f"{name} cannot be scheduled: {words}", ConfigurationError if is_missing else None)
    events = [event for event in events_of(pod) if "Schedul" not in event["reason"]]
    for state in (one["state"].get("waiting", {}) for one in _containers(pod)):
        if (reason := state.get("reason")) in _PULL:
            # A back-off does not say why.
            causes = [event["message"] for event in events if event["message"].startswith("Failed to pull")]
            words = causes[-1] if causes else state.get("message", "")
            return Obstacle(f"{name} cannot pull its image: {words}", _error_for(words), _PULL_SECONDS)
        if reason in _WRONG:
            words = state.get("message", "")
            return Obstacle(f"{name} cannot start ({reason}): {words}", _error_for(words))
    # An earlier warning is one that the pod has got past.
    if events and events[-1]["type"] == "Warning":
        words = events[-1]["message"]
        return Obstacle(
            f"{name} cannot start yet: {words}", ConfigurationError if _NO_VOLUME.search(words) else None
        )
    return Obstacle(
        f"{name} is {'pulling its image' if events and events[-1]['reason'] == 'Pulling' else 'starting'}."
    )


def missing_pods_obstacle(job: Manifest, pods: list[Manifest], events: list[Manifest]) -> Obstacle:
    """`pods` has the failed ones too. `events` are the Job's, the latest last."""
    from kubernetes.utils import parse_quantity

    nnodes = job["spec"]["completions"]
    if not events or events[-1]["reason"] != "FailedCreate":
        # The kubelet says why it has turned one away.
        rejected = (pod["status"].get("message") for pod in pods if pod["status"].get("phase") == "Failed")
        words = next(filter(None, rejected), "")
        return Obstacle(f"The Job {job['metadata']['name']} does not have all its pods yet. {words}".strip())
    words = re.sub(r'^.*?pods "[^"]*" is forbidden: ', "", events[-1]["message"])  # that name keeps changing
    if quota := _QUOTA.search(words):
        asked, limits = (dict(item.split("=") for item in part.split(",")) for part in quota.groups())
        is_hopeless = any(
            nnodes * parse_quantity(asked[name]) > parse_quantity(limits[name]) for name in asked
        )
    else:
        is_hopeless = not _MAY_PASS.search(words)
    return Obstacle(
        f"The Job cannot create its pods: {words}", ConfigurationError if is_hopeless else None, 5
    )


def pod_failure(pod: Manifest, log_of: Callable[[Manifest, str], str]) -> AirflowTorchError | None:
    """None for a pod that runs, or is to be replaced, or whose agent has told the rest."""
    name, status = f"Pod {pod['metadata']['name']}", pod["status"]
    if is_lost(pod):
        return NodeLostError(
            f"{name} does not end: its node {pod['spec'].get('nodeName')} has stopped answering."
        )
    if _is_disrupted(pod):
        return None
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
        if code not in (0, *KILLED, REPLACE_ME, FAIL_JOB):
            log = log_of(pod, container["name"])
            if refusal := re.search(f"{re.escape(REFUSAL)} (.*)", log):
                return ConfigurationError(f"{name} cannot run: {refusal[1]}")
            return NodeLostError(f"{name} ended: {container['name']} exited with {code}. Its log:\n{log}")
    if status.get("reason") == "Evicted":  # for passing a limit of its own, as its replacement would
        return NodeLostError(f"{name} was evicted: {status.get('message')}")
    return None


def has_failed_job(pod: Manifest) -> bool:
    """Kubernetes sees that only once the pod has ended, which an injected sidecar may never let it."""
    return _state(pod).get("terminated", {}).get("exitCode") == FAIL_JOB and not _is_disrupted(pod)


def is_running(pod: Manifest) -> bool:
    return "running" in _state(pod) and not is_lost(pod)


def is_lost(pod: Manifest) -> bool:
    """Kubernetes keeps such a pod, and makes no other, until somebody deletes its node."""
    if pod["status"].get("phase") in ("Failed", "Succeeded"):  # kept while the Job waits to replace it
        return False
    due = pod["metadata"].get("deletionTimestamp")
    return due is not None and time.time() > datetime.fromisoformat(due).timestamp() + _LOST_SECONDS


def _is_disrupted(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"] or bool(_condition(pod, "DisruptionTarget", "True"))


def _error_for(words: str) -> type[AirflowTorchError]:
    return NodeLostError if _MAY_PASS.search(words) else ConfigurationError


def _condition(pod: Manifest, kind: str, value: str) -> dict[str, Any] | None:
    conditions = pod["status"].get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, value)), None)


def _state(pod: Manifest) -> dict[str, Any]:
    return next((one["state"] for one in _containers(pod) if one["name"] == CONTAINER), {})


def _containers(pod: Manifest) -> list[dict[str, Any]]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
