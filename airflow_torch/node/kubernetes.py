"""What each pod runs. Kubernetes replaces one pod at a time, so here the nodes agree to start again together.

A pod that replaces another begins the job's next restart, and stops the others' ranks. Those wait, with their
outcomes recorded, until they see it. If no pod is missing and none was interrupted, the outcomes are final.
"""

import os
import signal
import sys
import time
from dataclasses import replace
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.host.cgroups import machine_limits
from airflow_torch.node.bootstrap import refuse
from airflow_torch.node.control import Stop, is_stopped_for_good
from airflow_torch.node.delivery import ReceivedJob
from airflow_torch.node.detached import run_node
from airflow_torch.node.events import read_head
from airflow_torch.node.heartbeat import AgentHeartbeat
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.outcome import is_success
from airflow_torch.storage.credentials import locate

# Exit codes, for the Job's failure policy. With 0, a pod that was evicted would never be replaced.
REPLACE_ME = 128 + signal.SIGTERM.value
FAIL_JOB = 42
# An upgrade of the cluster drains one node after another, each before the last pod's ranks have saved.
_MOST_VAIN_RESTARTS = 10


def main(job_name: str) -> None:
    _exit_on_sigterm()
    received = ReceivedJob.take_from_environment()
    job, index = received.job, int(os.environ["JOB_COMPLETION_INDEX"])
    try:
        received.check_reach()
    except ConfigurationError as error:
        refuse(str(error))
    if job.nproc_per_node == 1:  # or torch would start a thread for each core of the host
        os.environ.setdefault("OMP_NUM_THREADS", str(machine_limits()[0]))
    heads = _read_heads(job)
    mine, latest = heads[index], _latest_restart(heads)
    node = NodeSpec(
        index,
        job_id=job_name,
        restart=max(latest, mine["restart"] + 1),
        allocated_gpus=_allocated_gpus(job),
        most_vain_restarts=_MOST_VAIN_RESTARTS,
    )
    if mine["restart"] == latest and mine["outcome"] and is_success(mine["outcome"]):
        node = replace(node, restart=_wait_for_restart(job, replace(node, restart=latest)))
    elif node.restart and not is_stopped_for_good(folder := locate(job.try_folder, job.storage)):
        Stop(f"the pod of node {index} was replaced", node.restart - 1).write(folder)
    while True:
        outcome, is_signalled = run_node(
            received, node, str(node.restart), os.environ.get("KUBERNETES_SERVICE_HOST")
        )
        _exit_on_sigterm()
        if is_signalled:
            sys.exit(REPLACE_ME)
        if "error" in outcome and not outcome["is_follower"]:
            sys.exit(FAIL_JOB)
        node = replace(node, restart=_wait_for_restart(job, node))


def _wait_for_restart(job: JobSpec, node: NodeSpec) -> int:
    """Returns its number, or exits if there will be none."""
    stops: list[Stop] = []
    with AgentHeartbeat(
        job, node, lambda stop: stops.append(stop) if stop.restart is None else None
    ) as heartbeat:
        heartbeat.set_phase("stopping")
        began = time.monotonic()
        while not stops:
            heads = _read_heads(job)
            if (latest := _latest_restart(heads)) > node.restart:
                return latest
            if _has_succeeded(heads):
                sys.exit(0)
            outcomes = _outcomes(heads)
            if len(outcomes) == job.nnodes and not any(outcome["interrupted"] for outcome in outcomes):
                sys.exit(FAIL_JOB)
            time.sleep(min(0.2 + (time.monotonic() - began) / 10, 2))
        heartbeat.stop_peers(stops[0])
    sys.exit(FAIL_JOB)


def _read_heads(job: JobSpec) -> list[dict[str, Any]]:
    folder = locate(job.events, job.storage)
    return [
        {"restart": -1, "outcome": None, **(read_head(folder, index) or {})} for index in range(job.nnodes)
    ]


def _latest_restart(heads: list[dict[str, Any]]) -> int:
    return max(head["restart"] for head in heads)


def _outcomes(heads: list[dict[str, Any]]) -> list[dict[str, Any]]:
    latest = _latest_restart(heads)
    return [head["outcome"] for head in heads if head["outcome"] and head["restart"] == latest]


def _has_succeeded(heads: list[dict[str, Any]]) -> bool:
    return len(outcomes := _outcomes(heads)) == len(heads) and all(map(is_success, outcomes))


def _exit_on_sigterm() -> None:
    """A container's first process ignores a signal that it has no handler for."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(REPLACE_ME))


def _allocated_gpus(job: JobSpec) -> list[str]:
    """A container sees only its own, unless it is privileged. NVIDIA's device plugin names them."""
    named = os.environ.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
    gpus = named if named[0].startswith(("GPU-", "MIG-")) else map(str, range(job.gpus_per_node))
    return list(gpus)[: job.gpus_per_node]
