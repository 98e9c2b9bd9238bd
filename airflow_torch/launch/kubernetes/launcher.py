"""Submits, finds and deletes an Indexed Job, by its name. It polls, so there is no watch to expire."""

import time
from pathlib import Path
from typing import Any

from airflow_torch.errors import AirflowTorchError, NodeLostError, SignalError, serialize_error
from airflow_torch.gpu.devices import Inventory
from airflow_torch.launch.kubernetes import diagnosis, manifests
from airflow_torch.launch.kubernetes.api import RefusedError, check_rights
from airflow_torch.launch.kubernetes.diagnosis import Obstacle
from airflow_torch.launch.kubernetes.gpus import read_inventories
from airflow_torch.launch.kubernetes.manifests import JobShape, Manifest
from airflow_torch.launch.kubernetes.settings import KubernetesSettings, check_kubernetes
from airflow_torch.launch.launcher import Connections, Handle, JobStatus, Launcher, LaunchRequest
from airflow_torch.node.delivery import pack_for_nodes
from airflow_torch.settings.launchers import Kubernetes

# For pods that the cluster has no room for, while others may hold GPUs. A node that is added takes minutes.
DEFAULT_SLOT_TIMEOUT = 1800
_DELETE_SECONDS = 30


class KubernetesLauncher(Launcher):
    name = "kubernetes"
    is_detached = True
    status_seconds = (1, 15)

    def __init__(self, connections: Connections, handle: Handle) -> None:
        super().__init__(connections, handle)
        self._api = connections.kubernetes(handle["conn_id"])
        self._name, self._namespace = handle["name"], handle["namespace"] or self._api.namespace
        self._missing_since: float | None = None  # when a pod was first seen to be missing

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
        manifest = manifests.job_manifest(shape, settings)
        check_rights(self._api, self._namespace)
        if not (made := self._read_job()):
            # Only where the namespace demands it, since it rules out every image that runs as root.
            if "runAsNonRoot" in self._create("job", manifest, dry_run="All"):
                manifest = manifests.job_manifest(shape, settings, must_be_non_root=True)
            self._create("job", manifest)
            made = self._call("read_namespaced_job")
        uid = made["metadata"]["uid"]
        self._create(
            "secret", manifests.secret_manifest(shape, uid, self._deliver(request), pack_for_nodes())
        )
        self._create("service", manifests.service_manifest(shape, uid))
        self._call("patch_namespaced_job", manifests.start_patch(settings))
        return self._name

    def status(self) -> JobStatus:
        job = self._read_job()
        if job and manifests.SUBMITTED not in job["metadata"].get("annotations", {}):
            self.clean_up()  # its task died in the submit, so it has no pod
            job = None
        if job is None:
            error: AirflowTorchError = SignalError(f"The Job {self._name} was deleted.")
            return JobStatus("ended", error=serialize_error(error))
        if "deletionTimestamp" in job["metadata"]:
            return JobStatus("running")  # its pods are saving
        selector = f"{manifests.JOB_LABEL}={self._name}"
        pods = self._api.call("list_namespaced_pod", self._namespace, label_selector=selector).body["items"]
        failure = next(filter(None, (diagnosis.pod_failure(pod, self._log_of) for pod in pods)), None)
        ends = {one["type"]: one for one in job["status"].get("conditions", ()) if one["status"] == "True"}
        if "Complete" in ends:
            return JobStatus("ended", job_id=self._name)
        if end := ends.get("Failed"):
            error = failure or NodeLostError(f"The Job {self._name} has failed: {end.get('message')}")
            return JobStatus(
                "ended", str(failure or "").partition("\n")[0], serialize_error(error), self._name
            )
        if "FailureTarget" in ends or any(map(diagnosis.fails_job, pods)):
            return JobStatus("running", job_id=self._name)  # the other pods are saving
        if failure:  # Kubernetes would replace that pod
            return JobStatus("waiting", str(failure).partition("\n")[0], serialize_error(failure), self._name)
        return self._progress(job, [pod for pod in pods if pod["status"].get("phase") != "Failed"])

    def cancel(self, *, force: bool) -> None:
        """The pods' termination grace covers ours. Without the policy, they would be left running."""
        self._if_there("delete_namespaced_job", propagation_policy="Foreground")

    def clean_up(self) -> None:
        self.cancel(force=True)
        deadline = time.monotonic() + _DELETE_SECONDS
        while self._read_job() and time.monotonic() < deadline:
            time.sleep(0.25)

    def inventories(self, settings: KubernetesSettings) -> list[Inventory]:
        return read_inventories(self._api, settings.pod["spec"].get("nodeSelector") or {})

    def _progress(self, job: Manifest, pods: list[Manifest]) -> JobStatus:
        nnodes, what = job["spec"]["completions"], f"The Job {self._name}"
        if job["spec"].get("suspend"):
            return JobStatus("waiting", f"{what} is suspended, and waits for its queue.", job_id=self._name)
        obstacles = [
            diagnosis.pod_obstacle(pod, self._warning_about)
            for pod in [pod for pod in pods if pod["status"].get("phase") == "Pending"][:3]
            if not diagnosis.is_running(pod)
        ]
        if len(pods) < nnodes:
            newest = max((diagnosis.seconds(pod["metadata"]["creationTimestamp"]) for pod in pods), default=0)
            since = max(
                newest,
                diagnosis.seconds(job["status"].get("startTime") or job["metadata"]["creationTimestamp"]),
            )
            warning = self._warning_about(job, "Error creating", after=since)
            self._missing_since = self._missing_since or time.time()
            fallback = Obstacle(f"{what} has {len(pods)} of its {nnodes} pods.", self._missing_since)
            obstacles.append(
                diagnosis.creation_obstacle(warning, self._missing_since, nnodes) if warning else fallback
            )
        else:
            self._missing_since = None
        if not obstacles:
            hosts = ", ".join(sorted({pod["spec"]["nodeName"] for pod in pods})[:8])
            return JobStatus("running", f"{what} runs on {hosts}.", job_id=self._name)
        worst = max(obstacles, key=lambda one: (one.error is not None, one.takes_room))
        error: AirflowTorchError | None = None
        if worst.error and time.time() - worst.since > worst.patience:
            error = worst.error(worst.text)
        wait = (worst.since, DEFAULT_SLOT_TIMEOUT) if worst.takes_room else None
        return JobStatus("waiting", worst.text, serialize_error(error) if error else None, self._name, wait)

    def _warning_about(self, manifest: Manifest, word: str, after: float = 0) -> str:
        selector = f"involvedObject.uid={manifest['metadata']['uid']},type=Warning"
        events = self._api.call("list_namespaced_event", self._namespace, field_selector=selector).body[
            "items"
        ]
        dated = (
            (
                diagnosis.seconds(one.get("lastTimestamp") or one["metadata"]["creationTimestamp"]),
                one["message"],
            )
            for one in events
            if word in one["message"] and one["reason"] != "FailedScheduling"
        )
        return max((one for one in dated if one[0] >= after), default=(0, ""))[1]

    def _log_of(self, pod: Manifest, container: str) -> str:
        try:
            where = pod["metadata"]["name"], self._namespace
            return self._api.call("read_namespaced_pod_log", *where, container=container, tail_lines=40).body
        except (RefusedError, ConnectionError) as error:  # its node may be gone
            return f"(not available: {error})"

    def _create(self, kind: str, manifest: Manifest, **options: Any) -> str:
        """Returns the server's warnings. An answer may have been lost, so one that exists will do."""
        try:
            method = f"create_namespaced_{kind}"
            return self._api.call(
                method, self._namespace, manifest, field_validation="Strict", **options
            ).warnings
        except RefusedError as error:
            if error.status != 409:
                raise
        return ""

    def _read_job(self) -> Manifest | None:
        return self._if_there("read_namespaced_job")

    def _if_there(self, method: str, **options: Any) -> Any:
        try:
            return self._call(method, **options)
        except RefusedError as error:
            if error.status != 404:
                raise
        return None

    def _call(self, method: str, *args: Any, **options: Any) -> Any:
        return self._api.call(method, self._name, self._namespace, *args, **options).body
