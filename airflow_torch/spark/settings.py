"""Where a session runs and with which settings, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_torch.contracts.job import Job
from airflow_torch.errors import ConfigurationError

DYNAMIC_ALLOCATION = "spark.dynamicAllocation.enabled"
IGNORE_SSL = "pytorch.spark.distributor.ignoreSsl"  # as TorchDistributor spells it


@dataclass(frozen=True)
class SparkSettings:
    """`master` is a Spark master, an sc:// URL for Spark Connect, or None for embedded Spark."""

    master: str | None = field(default=None, repr=False)
    conf: Mapping[str, str] = field(default_factory=dict, repr=False)
    short_job: bool = False

    @property
    def is_connect(self) -> bool:
        return self.master is not None and self.master.startswith("sc://")

    @property
    def is_local(self) -> bool:
        return self.master is None or self.master.partition("[")[0] == "local"


def as_settings(name: str, values: Any) -> dict[str, str]:
    """Names and values as the text that Spark wants."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise ConfigurationError(f"{name} must be a dict of names and values, not a {type(values).__name__}.")
    for key, value in values.items():
        if isinstance(value, Mapping | list | tuple | set):
            raise ConfigurationError(
                f"{name}[{key!r}] must be text, a number or a boolean, not a {type(value).__name__}."
            )
    return {
        str(key): str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in values.items()
        if value is not None
    }


def training_conf(settings: SparkSettings, job: Job) -> dict[str, str]:
    """The settings of an application that is started to train. A Connect server has its own."""
    if settings.is_connect or settings.is_local:
        return dict(settings.conf)
    conf = {"spark.executor.instances": str(job.nnodes)}
    if gpus := job.gpus_per_node:
        conf |= {f"spark.{level}.resource.gpu.amount": str(gpus) for level in ("executor", "task")}
    # Spark refuses a barrier stage under dynamic allocation. A fixed request grows a cluster too.
    return {**conf, **settings.conf, DYNAMIC_ALLOCATION: "false"}


def scoring_conf(settings: SparkSettings, gpus_per_node: int) -> dict[str, str]:
    """The settings of an application that is started to score on GPUs, one for each task."""
    if settings.is_connect or settings.is_local:
        return dict(settings.conf)
    amounts = {"executor": gpus_per_node, "task": 1}
    return {**{f"spark.{level}.resource.gpu.amount": str(n) for level, n in amounts.items()}, **settings.conf}
