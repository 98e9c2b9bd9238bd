"""What srun starts on each node.

It exits with 0 whenever it has recorded an outcome, or Slurm would kill the other nodes' ranks as they save.
Its stdout tells the batch script what is to become of the job.
"""

import os
from dataclasses import replace

from airflow_torch.errors import ConfigurationError
from airflow_torch.node.bootstrap import refuse
from airflow_torch.node.control import is_stopped_for_good
from airflow_torch.node.delivery import ReceivedJob
from airflow_torch.node.detached import run_node
from airflow_torch.node.events import read_head
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.outcome import is_success
from airflow_torch.storage.credentials import locate

# Beyond the grace period: for the last upload, and to requeue.
_MARGIN_SECONDS = 15


def main(time_left: str, script_pid: str) -> None:
    received, env = ReceivedJob.take_from_environment(), os.environ
    job = received.job
    node = NodeSpec(
        int(env["SLURM_NODEID"]),
        job_id=env["SLURM_JOB_ID"],
        restart=int(env.get("SLURM_RESTART_COUNT", 0)),
        seconds=training_seconds(time_left, job.grace_period),
    )
    try:
        if not node.restart:
            received.check_reach()
        node = replace(node, allocated_gpus=_allocated_gpus(job))
    except ConfigurationError as error:
        refuse(str(error))
    if (head := read_head(locate(job.events, job.storage), node.index)) and head["job_id"] != node.job_id:
        return  # a submit that had seemed lost got through as well, and the other job has done the work
    if job.nproc_per_node == 1:  # or torch would start a thread for each core of the host
        env.setdefault("OMP_NUM_THREADS", env["SLURM_CPUS_ON_NODE"])
    if job.gpus_per_node and (cpus := int(env["SLURM_CPUS_ON_NODE"])) < 2 * job.nproc_per_node:
        note = f"Slurm gave {cpus} CPUs for {job.nproc_per_node} GPU ranks, which may starve them."
        node = replace(node, note=f"{note} Raise cpus_per_node.")
    # A controller that has crashed may start a job again with the same count.
    meeting = f"{node.restart}-{script_pid}"
    outcome, _ = run_node(received, node, meeting, env.get("SLURM_LAUNCH_NODE_IPADDR"))
    if outcome["interrupted"] and not is_stopped_for_good(locate(job.try_folder, job.storage)):
        print("requeue")
    elif not is_success(outcome):
        print("failed")


def training_seconds(time_left: str, grace_period: float) -> float | None:
    """`time_left` is squeue's [days-][hours:]minutes:seconds, or a word for a job with no limit."""
    parts = time_left.replace("-", ":").split(":")
    if not all(map(str.isdigit, parts)):
        return None
    left = sum(int(part) * unit for part, unit in zip(reversed(parts), (1, 60, 3600, 86400), strict=False))
    return max(left - grace_period - _MARGIN_SECONDS, left / 2)


def _allocated_gpus(job: JobSpec) -> list[str]:
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if len(gpus) < job.gpus_per_node:
        raise ConfigurationError(
            f"gpus_per_node is {job.gpus_per_node}, and Slurm gave {os.environ['SLURMD_NODENAME']} "
            f"{len(gpus)} in CUDA_VISIBLE_DEVICES. Leave GPUs out of options, and that variable out of setup."
        )
    return gpus[: job.gpus_per_node]
