"""Builds torchrun's command line and environment."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.processes import RANK_MODULE
from airflow_torch.packaging.imports import import_roots
from airflow_torch.settings.environment import CHECKPOINTS, DATASET, OUTPUT, SETTINGS, SNAPSHOT, STORAGE

_PLACEHOLDER = re.compile(r"\$\{(AIRFLOW_TORCH_(?:DATASET|OUTPUT|CHECKPOINTS|DATA_DIR|START_FROM))\}")
# torchrun takes defaults from these, and the ranks must not believe that they belong to another job.
_FOREIGN = re.compile(r"PET_.*|TORCHELASTIC_.*|AIRFLOW_TORCH_(DATASET|DATA_DIR|START_FROM)")


def find_placeholders(args: list[str]) -> set[str]:
    """The names of the variables that the arguments ask for."""
    return {name for arg in args for name in _PLACEHOLDER.findall(arg)}


def torchrun_command(job: JobSpec, node: NodeSpec, python: str, env: Mapping[str, str]) -> list[str]:
    options = {
        "nnodes": job.nnodes,
        "nproc-per-node": job.nproc_per_node,
        "max-restarts": job.max_restarts,
        "rdzv-backend": "airflow-torch",
        "rdzv-endpoint": node.rendezvous,
        "rdzv-id": f"{job.process_tag}-{job.settings.attempt}",
        "rdzv-conf": f"is_host={node.hosts_rendezvous}",
        # Otherwise torchrun advertises the host's name, which may not resolve.
        "local-addr": node.address,
    }
    return [
        *(python, "-m", "airflow_torch.node.torchrun"),
        *(f"--{name}={value}" for name, value in options.items()),
        # Without the "--", torchrun takes an argument such as --n for a short form of its own.
        *("--module", "--", RANK_MODULE, job.program.kind, job.program.target),
        *(_PLACEHOLDER.sub(lambda match: env.get(match[1], ""), arg) for arg in job.program.args),
    ]


def rank_environment(
    job: JobSpec, node: NodeSpec, scratch: Path, package: Path, inherited: Mapping[str, str]
) -> dict[str, str]:
    interfaces = {"GLOO_SOCKET_IFNAME": node.interface, "NCCL_SOCKET_IFNAME": node.interface}
    defaults = dict(interfaces)
    if job.nproc_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"  # as torchrun would, but without its warning
    if job.world_size > 1:
        # Without these, each rank of a Lightning or Hugging Face Trainer may train a model of its own.
        defaults |= {"PL_TRAINER_DEVICES": str(job.nproc_per_node), "PL_TRAINER_NUM_NODES": str(job.nnodes)}
        if not job.gpus_per_node:
            defaults["ACCELERATE_USE_CPU"] = "true"
    env = {
        **defaults,
        **{name: value for name, value in inherited.items() if not _FOREIGN.fullmatch(name)},
        **(interfaces if job.nnodes == 1 else {}),  # the host's choice is meant for jobs that leave it
        **({} if job.gpus_per_node else {"CUDA_VISIBLE_DEVICES": ""}),  # other tasks may have leased them
        "TMPDIR": str(scratch / "tmp"),
        **job.program.env,
        "PYTHONUNBUFFERED": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(job.grace_period)),
        "AIRFLOW_TORCH_STATUS": str(scratch / "status"),
        "AIRFLOW_TORCH_GRACE_PERIOD": str(job.grace_period),
        SETTINGS: job.settings.to_json(),
        SNAPSHOT: json.dumps(job.table_version),
        STORAGE: json.dumps(job.storage),
        OUTPUT: job.settings.output,
        CHECKPOINTS: job.settings.checkpoints,
        **({DATASET: job.dataset} if job.dataset else {}),
    }
    code_roots = import_roots(Path(job.program.code)) if job.program.code else []
    roots = [str(package), *map(str, code_roots), *filter(None, [env.get("PYTHONPATH")])]
    return {**env, "PYTHONPATH": os.pathsep.join(roots)}
