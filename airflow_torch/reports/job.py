"""Where a training's job is, why it has restarted, and the time that all of the task's jobs have used."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_torch.launch.failures import describe, first_failure
from airflow_torch.node.outcome import last_seen, seconds_run

if TYPE_CHECKING:
    from airflow_torch.launch.job_record import JobRecord
    from airflow_torch.launch.launcher import JobStatus

_MAX_RESTARTS = 20
_MAX_HOSTS = 64
_NO_TIME = {"seconds": 0.0, "gpu_seconds": 0.0}


class JobHistory:
    """Times come from the nodes' own records, so they are right however long nobody has watched."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        stored = stored or {}
        self._current: dict[str, Any] = dict(stored.get("current") or {})
        self._earlier: dict[str, Any] = dict(stored.get("earlier") or {**_NO_TIME, "restarts": 0})
        self._restarts: list[dict[str, Any]] = list(stored.get("restarts", ()))  # the latest first

    def begin(self, record: JobRecord, try_number: int, *, is_afresh: bool) -> None:
        """Another job. The GPUs of a training that was given up have been paid for all the same."""
        self._earlier = {name: self.total(name) for name in self._earlier}
        if is_afresh:
            self._earlier, self._restarts = self._earlier | {"seconds": 0.0, "restarts": 0}, []
        self._current = {
            "launcher": record.launcher,
            "id": record.job_id,
            "try": try_number,
            "nnodes": record.nnodes,
            "gpus_per_node": record.gpus_per_node,
            "idle_since": round(record.submitted),
            "hosts": [],
        }

    def total(self, name: str) -> float:
        """Of "seconds", "gpu_seconds" or "restarts"."""
        return round(self._earlier[name] + self._current.get(name, 0), 1)

    def observe_status(self, status: JobStatus | None, trouble: Exception | None) -> None:
        job = self._current
        job["trouble"] = trouble and str(trouble)
        if status:
            job |= {"state": status.state, "why": status.note if status.state == "waiting" else None}
            job |= {"id": job.get("id") or status.job_id, "machines": status.machines or job.get("machines")}
        # Its nodes have begun, whatever the back end said last.
        if trouble and job.get("hosts") and not job["idle_since"]:
            job |= {"state": "running", "why": None}

    def observe_nodes(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        job, nodes = self._current, [states[node] for node in sorted(states)]
        ends = [last_seen(node) for node in nodes if node.get("outcome")]
        seconds = [seconds_run(node) for node in nodes]
        job |= {
            "id": nodes[0].get("job_id") or job.get("id"),
            "hosts": [node.get("host") for node in nodes[:_MAX_HOSTS]],
            "restarts": max(node.get("restarts", 0) for node in nodes),
            "seconds": round(max(seconds), 1),
            "gpu_seconds": round(job.get("gpus_per_node", 0) * sum(seconds), 1),
            "idle_since": round(max(ends)) if ends else None,
        }

    def observe_restart(self, event: Mapping[str, Any], host: str) -> None:
        """Each node tells of it, and the one that knows most gives the cause."""
        if "number" not in event:  # from a job that an earlier release submitted
            return
        cause, weight = event.get("cause", "A rank on another node failed."), event.get("weight", 0)
        if failure := first_failure(event.get("failures", [])):
            cause, weight = describe({**failure, "host": host}), 1 if failure.get("lost_peer") else 2
        restart = {
            "number": self._earlier["restarts"] + event["number"],
            "try": self._current.get("try"),
            "time": round(event["time"]),
            "by": "torchrun" if event["type"] == "restart" else self._current.get("launcher"),
            "cause": cause.partition("\n")[0][:300],
            "weight": weight,
        }
        by_number = {one["number"]: one for one in self._restarts}
        if weight > by_number.get(restart["number"], {"weight": -1})["weight"]:
            by_number[restart["number"]] = restart
        self._restarts = [by_number[number] for number in sorted(by_number, reverse=True)[:_MAX_RESTARTS]]

    def document(self) -> dict[str, Any]:
        return {"current": self._current, "earlier": self._earlier, "restarts": self._restarts}
