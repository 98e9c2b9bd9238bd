"""Where a training runs, for back ends that take more than a name. These are settings only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

from airflow_torch.errors import ConfigurationError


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


LauncherSetting = str | Slurm


def launcher_name(given: Any) -> Any:
    """`given` is an operator's `launcher`."""
    return "slurm" if isinstance(given, Slurm) else given


def check_can_defer(given: Any) -> None:
    """For a task that asks to, with a `launcher` that may still be a template."""
    if (name := str(launcher_name(given)).strip().lower()) in ("local", "spark"):
        raise ConfigurationError(
            f"deferrable=True needs a launcher whose jobs outlive the worker, such as Slurm(...). Those of "
            f"the {name} launcher end with their task. Leave deferrable out."
        )
