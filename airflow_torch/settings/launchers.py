"""Where a training runs, for back ends that take more than a name. These are settings only."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import is_unset


@dataclass(kw_only=True)
class Slurm:
    """Trains in a Slurm job, which goes on when the Airflow worker does not.

    :param conn_id: an SSH connection to a login node; with None, `sbatch` runs on the worker
    :param partition: by default the cluster's
    :param account: the account to charge
    :param time_limit: for each stretch of the job, which then saves and is requeued. A `timedelta`, or as
        Slurm writes it: "4:00:00", "2-12", or minutes
    :param cpus_per_node: by default one for each rank, or what the cluster gives with the GPUs
    :param memory_per_node: like "64G" or "64GiB"; by default the cluster's
    :param options: more of sbatch's long options, as in `{"qos": "high", "exclusive": True}`
    :param setup: shell lines that run before the ranks start, such as `module load`
    """

    template_fields: ClassVar[Sequence[str]] = (
        *("conn_id", "partition", "account", "time_limit", "cpus_per_node", "memory_per_node"),
        *("options", "setup"),
    )

    conn_id: str | None = None
    partition: str | None = None
    account: str | None = None
    time_limit: timedelta | int | str | None = None
    cpus_per_node: int | str | None = None
    memory_per_node: int | str | None = None
    options: Mapping[str, Any] | Sequence[str] | None = None
    setup: str | Sequence[str] | None = None


@dataclass(kw_only=True)
class Kubernetes:
    """Trains in an Indexed Job with a pod for each node, which goes on when the Airflow worker does not.

    :param conn_id: a `kubernetes` connection; with None, `kubernetes_default` if there is one, else the
        account of Airflow's pod or `~/.kube/config`
    :param image: one with Python and torch
    :param namespace: by default the connection's
    :param cpus_per_node: each pod's request and limit, like 8 or "500m"
    :param memory_per_node: the same, like "64Gi" or "64GiB". It includes `/dev/shm`
    :param queue: the Kueue queue to wait in
    :param pod_template: a pod to merge ours over, as a dict or a YAML file relative to the DAG file. Its
        container named "torch" is the ranks', and the others are sidecars
    """

    template_fields: ClassVar[Sequence[str]] = (
        *("conn_id", "image", "namespace", "cpus_per_node", "memory_per_node", "queue", "pod_template"),
    )

    conn_id: str | None = None
    image: str | None = None
    namespace: str | None = None
    cpus_per_node: float | str | None = None
    memory_per_node: int | str | None = None
    queue: str | None = None
    pod_template: Mapping[str, Any] | str | os.PathLike[str] | None = None


LauncherSetting = str | Slurm | Kubernetes


def launcher_name(given: Any) -> Any:
    """`given` is an operator's `launcher`."""
    names = {Slurm: "slurm", Kubernetes: "kubernetes"}
    return next((name for kind, name in names.items() if isinstance(given, kind)), given)


def is_detached(given: Any) -> bool:
    """Whether its jobs may outlive their task. A template's may."""
    return not is_unset(given) and str(launcher_name(given)).strip().lower() not in ("local", "spark")


def check_can_defer(given: Any) -> None:
    """For a task that asks to, with a `launcher` that may still be a template."""
    if not is_detached(given):
        raise ConfigurationError(
            f"deferrable=True needs a launcher whose jobs outlive the worker, Slurm or Kubernetes. Those of "
            f"the {given} launcher end with their task. Leave deferrable out."
        )
