"""Where a session runs and with which settings, as plain data."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.node.job import JobSpec
from airflow_torch.spark.containers import gpu_discovery, sized

DYNAMIC_ALLOCATION = "spark.dynamicAllocation.enabled"
IGNORE_SSL = "pytorch.spark.distributor.ignoreSsl"  # as TorchDistributor spells it
PRINCIPAL, KEYTAB = "spark.kerberos.principal", "spark.kerberos.keytab"


@dataclass(frozen=True)
class SparkSettings:
    """`master` is a Spark master, an sc:// URL for Spark Connect, or None for embedded Spark."""

    master: str | None = field(default=None, repr=False)
    conf: Mapping[str, str] = field(default_factory=dict, repr=False)
    short_job: bool = False
    keytab: bytes | None = field(default=None, repr=False)  # the content of the connection's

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


def site_defaults() -> dict[str, str]:
    """The plain lines of the spark-defaults.conf that the driver will load."""
    home = os.environ.get("SPARK_HOME")
    folder = os.environ.get("SPARK_CONF_DIR") or (home and f"{home}/conf")
    if not folder or not (file := Path(folder, "spark-defaults.conf")).is_file():
        return {}
    text = re.sub(r"\\\n[ \t]*", "", file.read_text(errors="replace"))
    return dict(re.findall(r"^[ \t]*(spark\.[^\s=:]+)[ \t=:]+(\S.*?)[ \t]*$", text, re.MULTILINE))


def training_conf(settings: SparkSettings, job: JobSpec) -> dict[str, str]:
    """The settings of an application that is started to train. A Connect server has its own."""
    if settings.is_connect or settings.is_local:
        return dict(settings.conf)
    conf = _executor_conf(settings, tasks=1, models=job.nproc_per_node, gpus=job.gpus_per_node)
    # Spark refuses a barrier stage under dynamic allocation. A fixed request grows a cluster too.
    return {"spark.executor.instances": str(job.nnodes), **conf, DYNAMIC_ALLOCATION: "false"}


def scoring_conf(settings: SparkSettings, gpus_per_node: int) -> dict[str, str]:
    """The settings of an application that is started to score on GPUs, one for each task."""
    if settings.is_connect or settings.is_local:
        return dict(settings.conf)
    return _executor_conf(settings, tasks=gpus_per_node, models=1, gpus=1)


def _executor_conf(settings: SparkSettings, *, tasks: int, models: int, gpus: int) -> dict[str, str]:
    """With the user's own. An executor runs `tasks` tasks, each with that many models and GPUs."""
    conf, master = dict(settings.conf), str(settings.master)
    if gpus:
        conf.setdefault("spark.executor.resource.gpu.amount", str(tasks * gpus))
        conf.setdefault("spark.task.resource.gpu.amount", str(gpus))
    if master != "yarn" and not master.startswith("k8s://"):
        return conf
    site = site_defaults()
    discovery = gpu_discovery(master, conf, site) if gpus else {}
    return sized(conf, site, tasks=tasks, models=models) | conf | discovery
