"""Submits, finds and deletes an Indexed Job, by its name. It polls, so there is no watch to expire."""

import time
from pathlib import Path
from typing import Any

from airflow_torch.errors import NodeLostError, SignalError, serialize_error
from airflow_torch.gpu.devices import Inventory
from airflow_torch.launch.kubernetes import diagnosis, manifests
from airflow_torch.launch.kubernetes.api import RefusedError, check_rights
from airflow_torch.launch.kubernetes.gpus import read_inventories
from airflow_torch.launch.kubernetes.manifests import JobShape, Manifest
from airflow_torch.launch.kubernetes.settings import KubernetesSettings, check_kubernetes
from airflow_torch.launch.launcher import (
    BackEndUnreachableError,
    Connections,
    Handle,
    JobStatus,
    Launcher,
    LaunchRequest,
)
from airflow_torch.node.delivery import pack_for_nodes
from airflow_torch.settings.launchers import Kubernetes

# For pods that the cluster has no room for, while others may hold GPUs. A node that is added takes minutes.
DEFAULT_SLOT_TIMEOUT = 1800
_DELETE_SECONDS = 30
_MOST_PODS_EXAMINED = 3


class KubernetesLauncher(Launcher):
    name = "kubernetes"
    is_detached = True
    status_seconds = (1, 15)

    def __init__(self, connections: Connections, handle: Handle) -> None:
        super().__init__(connections, handle)
        self._api = connections.kubernetes(handle["conn_id"])
        self._name, self._namespace = handle["name"], handle["namespace"] or self._api.namespace
        self._core = f"/api/v1/namespaces/{self._namespace}"
        self._jobs = f"/apis/batch/v1/namespaces/{self._namespace}/jobs"
        self._waiting_since: float | None = None
        self._blocked_since: float | None = None  # by an obstacle that is an error if it lasts

    @classmethod
    def check_settings(cls, given: Any, dag_folder: Path) -> KubernetesSettings:
        return check_kubernetes(given if isinstance(given, Kubernetes) else Kubernetes(), dag_folder)

    @classmethod
    def new_handle(cls, job_name: str, settings: KubernetesSettings) -> Handle:
        return {"name": job_name, "conn_id": settings.conn_id, "namespace": settings.namespace}

    def submit(self, request: LaunchRequest) -> str:
        job, settings = request.job, request.settings
        shape = JobShape(
            self._name, request.task_ids, job.nnodes, job.gpus_per_node, job.grace_period, job.program.python
        )
        check_rights(self._api, self._namespace)
        labels = self._api.request("GET", self._core)["metadata"].get("labels", {})
        # Only where the namespace demands it, since it rules out every image that runs as root.
        is_restricted = labels.get("pod-security.kubernetes.io/enforce") == "restricted"
        self._create(self._jobs, manifests.job_manifest(shape, settings, must_be_non_root=is_restricted))
        uid = self._api.request("GET", f"{self._jobs}/{self._name}")["metadata"]["uid"]
        secret = manifests.secret_manifest(shape, uid, self._deliver(request), pack_for_nodes())
        self._create(f"{self._core}/secrets", secret)
        self._create(f"{self._core}/services", manifests.service_manifest(shape, uid))
        self._api.request("PATCH", f"{self._jobs}/{self._name}", manifests.start_patch(settings))
        return self._name

    def status(self) -> JobStatus:
        job = self._on_job("GET")
        if job and manifests.SUBMITTED not in job["metadata"].get("annotations", {}):
            self.clean_up()  # its task died in the submit, so it has no pod
            job = None
        if job is None:
            return JobStatus(
                "ended", error=serialize_error(SignalError(f"The Job {self._name} was deleted."))
            )
        selector = f"{manifests.JOB_LABEL}={self._name}"
        pods = self._api.request("GET", f"{self._core}/pods", labelSelector=selector)["items"]
        failure = next(filter(None, (diagnosis.pod_failure(pod, self._log_of) for pod in pods)), None)
        ends = {one["type"]: one for one in job["status"].get("conditions", ()) if one["status"] == "True"}
        if "Complete" in ends:
            return JobStatus("ended", job_id=self._name)
        note, is_deleted = str(failure or "").partition("\n")[0], "deletionTimestamp" in job["metadata"]
        if (
            is_deleted
            or ends.keys() & {"Failed", "FailureTarget"}
            or any(map(diagnosis.has_failed_job, pods))
        ):
            if any(map(diagnosis.is_running, pods)):
                return JobStatus("running", note, job_id=self._name)  # they are saving
            why = (
                "was deleted"
                if is_deleted
                else f"has failed: {ends.get('FailureTarget', {}).get('message', '')}"
            )
            error = failure or (SignalError if is_deleted else NodeLostError)(f"The Job {self._name} {why}")
            return JobStatus("ended", note, serialize_error(error), self._name)
        if failure:  # Kubernetes would replace that pod, or wait for it
            return JobStatus("waiting", note, serialize_error(failure), self._name)
        return self._progress(job, pods)

    def cancel(self, *, force: bool) -> None:
        """The pods' termination grace covers ours. Without the policy, they would be left running."""
        self._on_job("DELETE", propagationPolicy="Foreground")

    def clean_up(self) -> None:
        self.cancel(force=True)
        deadline = time.monotonic() + _DELETE_SECONDS
        while self._on_job("GET") and time.monotonic() < deadline:
            time.sleep(0.25)
        # The pod of a node that is lost would keep it for good.
        self._on_job("DELETE", propagationPolicy="Background")

    def inventories(self, settings: KubernetesSettings) -> list[Inventory]:
        return read_inventories(self._api, settings.pod["spec"].get("nodeSelector") or {})

    def _progress(self, job: Manifest, pods: list[Manifest]) -> JobStatus:
        what, now = f"The Job {self._name}", time.time()
        alive = [pod for pod in pods if pod["status"].get("phase") != "Failed"]
        pending = [
            pod for pod in alive if pod["status"].get("phase") == "Pending" and not diagnosis.is_running(pod)
        ]
        if job["spec"].get("suspend") or (not pending and len(alive) >= job["spec"]["completions"]):
            self._waiting_since = self._blocked_since = None
            if not job["spec"].get("suspend"):
                hosts = ", ".join(sorted({pod["spec"]["nodeName"] for pod in alive})[:8])
                return JobStatus("running", f"{what} runs on {hosts}.", job_id=self._name, machines=hosts)
            queue = job["metadata"]["labels"].get(manifests.QUEUE_LABEL)
            hint = (
                f" until Kueue admits it from the queue {queue}; kubectl describe workloads says why"
                * bool(queue)
            )
            return JobStatus("waiting", f"{what} is suspended{hint}.", job_id=self._name)
        obstacles = [diagnosis.pod_obstacle(pod, self._events_of) for pod in pending[:_MOST_PODS_EXAMINED]]
        if len(alive) < job["spec"]["completions"]:
            obstacles.append(diagnosis.missing_pods_obstacle(job, pods, self._events_of(job)))
        worst = max(obstacles, key=lambda one: (one.error is not None, "cannot" in one.text))
        self._waiting_since = self._waiting_since or now
        self._blocked_since = (self._blocked_since or now) if worst.error else None
        has_lasted = self._blocked_since is not None and now - self._blocked_since > worst.patience
        error = serialize_error(worst.error(worst.text)) if worst.error and has_lasted else None
        return JobStatus(
            "waiting", worst.text, error, self._name, (self._waiting_since, DEFAULT_SLOT_TIMEOUT)
        )

    def _events_of(self, manifest: Manifest) -> list[Manifest]:
        selector = f"involvedObject.uid={manifest['metadata']['uid']}"
        events = self._api.request("GET", f"{self._core}/events", fieldSelector=selector)["items"]
        # Times are in whole seconds. The sort is stable, and names end in the time of the first occurrence.
        return sorted(
            events, key=lambda one: one.get("lastTimestamp") or one["metadata"]["creationTimestamp"]
        )

    def _log_of(self, pod: Manifest, container: str) -> str:
        path = f"{self._core}/pods/{pod['metadata']['name']}/log"
        try:
            return self._api.request("GET", path, container=container, tailLines=40)
        except (RefusedError, ConnectionError) as error:  # its node may be gone
            return f"(not available: {error})"

    def _create(self, path: str, manifest: Manifest) -> None:
        """An answer may have been lost, so one that exists will do."""
        try:
            self._api.request("POST", path, manifest, fieldValidation="Strict")
        except RefusedError as error:
            if error.status != 409:
                raise
            if "already exists" not in str(error):  # as when several tasks draw on one quota at once
                raise BackEndUnreachableError(str(error)) from None

    def _on_job(self, method: str, **query: Any) -> Manifest | None:
        """None if the Job is not there."""
        try:
            return self._api.request(method, f"{self._jobs}/{self._name}", **query)
        except RefusedError as error:
            if error.status != 404:
                raise
        return None
