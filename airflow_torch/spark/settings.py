"""A session's master and settings as plain data, and the resources that its executors ask for."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.node.job import JobSpec
from airflow_torch.settings.arguments import as_float, as_int

DYNAMIC_ALLOCATION = "spark.dynamicAllocation.enabled"
IGNORE_SSL = "pytorch.spark.distributor.ignoreSsl"  # as TorchDistributor spells it
PRINCIPAL, KEYTAB = "spark.kerberos.principal", "spark.kerberos.keytab"

_CORES_PER_MODEL = 2
_MIB_PER_MODEL = 4096

_CORES, _TASK_CPUS = "spark.executor.cores", "spark.task.cpus"
_HEAP, _OVERHEAD = "spark.executor.memory", "spark.executor.memoryOverhead"
_FACTOR, _MIN_OVERHEAD = "spark.executor.memoryOverheadFactor", "spark.executor.minMemoryOverhead"
_SCRIPT, _VENDOR = "spark.executor.resource.gpu.discoveryScript", "spark.executor.resource.gpu.vendor"
_YARN_FILES = "spark.yarn.dist.files"
_DISCOVERY_SCRIPT = Path(__file__).with_name("find-gpus.sh")
# A pod looks for its GPUs before it fetches any file, so the script must be in the image. Spark's have this.
_SCRIPT_IN_IMAGE = "/opt/spark/examples/src/main/scripts/getGpusResources.sh"
_MIB_IN = {"b": 2**-20, "k": 2**-10, "m": 1, "": 1, "g": 2**10, "t": 2**20}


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


def as_spark_conf(name: str, values: Any) -> dict[str, str]:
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


def read_spark_defaults() -> dict[str, str]:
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
    defaults = read_spark_defaults()
    discovery = _gpu_discovery(master, conf, defaults) if gpus else {}
    return _container_size(conf, defaults, tasks=tasks, models=models) | conf | discovery


def _container_size(
    user_conf: Mapping[str, str], defaults: Mapping[str, str], *, tasks: int, models: int
) -> dict[str, str]:
    """YARN and Kubernetes give a container only what it asks for: here, room for `tasks` * `models` models.

    The `defaults`, from spark-defaults.conf, count only where they are larger.
    """
    cores = max(tasks * models * _CORES_PER_MODEL, as_int(_CORES, defaults.get(_CORES, 1)))
    if _TASK_CPUS in user_conf:
        cores = math.ceil(tasks * as_float(_TASK_CPUS, user_conf[_TASK_CPUS]))
    cores = as_int(_CORES, user_conf.get(_CORES, cores))
    # With fewer for a task, Spark would put several nodes in a container that is sized for one.
    conf = {_CORES: str(cores), _TASK_CPUS: str(max(1, cores // tasks))}
    if not user_conf.keys() & {_OVERHEAD, _FACTOR, _MIN_OVERHEAD}:
        # Not spark.executor.pyspark.memory: that limits address space, of which CUDA takes terabytes.
        known = {**defaults, **user_conf}
        share = _mib(known, _HEAP) * as_float(_FACTOR, known.get(_FACTOR, 0.1))
        mib = max(
            tasks * models * _MIB_PER_MODEL, share, _mib(defaults, _OVERHEAD), _mib(defaults, _MIN_OVERHEAD)
        )
        conf[_OVERHEAD] = f"{int(mib)}m"
    return conf


def _gpu_discovery(master: str, user_conf: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    """Without these, no executor with a GPU starts."""
    known = {**defaults, **user_conf}
    if master != "yarn":
        return {_SCRIPT: known.get(_SCRIPT, _SCRIPT_IN_IMAGE), _VENDOR: known.get(_VENDOR, "nvidia.com")}
    if _SCRIPT in known:
        return {}
    files = filter(None, [known.get(_YARN_FILES), _DISCOVERY_SCRIPT.as_uri()])
    return {_SCRIPT: f"./{_DISCOVERY_SCRIPT.name}", _YARN_FILES: ",".join(files)}


def _mib(conf: Mapping[str, str], key: str) -> float:
    if not (size := re.fullmatch(r"(\d+)(b|[kmgt]?)b?", conf.get(key, "0").strip().lower())):
        raise ConfigurationError(f"{key} must be a size such as 512m or 8g, not {conf[key]!r}.")
    return int(size[1]) * _MIB_IN[size[2]]
