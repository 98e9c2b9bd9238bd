"""What an executor's container asks of YARN or Kubernetes, which give it nothing that it does not ask for."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_float, as_int

CORES_PER_MODEL = 2
MIB_PER_MODEL = 4096

_CORES, _TASK_CPUS = "spark.executor.cores", "spark.task.cpus"
_HEAP, _OVERHEAD = "spark.executor.memory", "spark.executor.memoryOverhead"
_FACTOR, _LEAST_OVERHEAD = "spark.executor.memoryOverheadFactor", "spark.executor.minMemoryOverhead"
_SCRIPT, _VENDOR = "spark.executor.resource.gpu.discoveryScript", "spark.executor.resource.gpu.vendor"
_YARN_FILES = "spark.yarn.dist.files"
_OUR_SCRIPT = Path(__file__).with_name("find-gpus.sh")
# A pod looks for its GPUs before it fetches any file, so the script must be in the image. Spark's have this.
_SCRIPT_IN_IMAGE = "/opt/spark/examples/src/main/scripts/getGpusResources.sh"
_MIB_IN = {"b": 2**-20, "k": 2**-10, "m": 1, "": 1, "g": 2**10, "t": 2**20}


def sized(chosen: Mapping[str, str], site: Mapping[str, str], *, tasks: int, models: int) -> dict[str, str]:
    """For `tasks` tasks on an executor, each with `models` Python processes that hold a model.

    The `site`'s defaults are meant for any job, so they count only where they are larger.
    """
    cores = max(tasks * models * CORES_PER_MODEL, as_int(_CORES, site.get(_CORES, 1)))
    if _TASK_CPUS in chosen:
        cores = math.ceil(tasks * as_float(_TASK_CPUS, chosen[_TASK_CPUS]))
    cores = as_int(_CORES, chosen.get(_CORES, cores))
    # With fewer for a task, Spark would put several nodes in a container that is sized for one.
    conf = {_CORES: str(cores), _TASK_CPUS: str(max(1, cores // tasks))}
    if not chosen.keys() & {_OVERHEAD, _FACTOR, _LEAST_OVERHEAD}:
        # Not spark.executor.pyspark.memory: that limits address space, of which CUDA takes terabytes.
        known = {**site, **chosen}
        share = _mib(known, _HEAP) * as_float(_FACTOR, known.get(_FACTOR, 0.1))
        mib = max(tasks * models * MIB_PER_MODEL, share, _mib(site, _OVERHEAD), _mib(site, _LEAST_OVERHEAD))
        conf[_OVERHEAD] = f"{int(mib)}m"
    return conf


def gpu_discovery(master: str, chosen: Mapping[str, str], site: Mapping[str, str]) -> dict[str, str]:
    """Without these, no executor with a GPU starts."""
    known = {**site, **chosen}
    if master != "yarn":
        return {_SCRIPT: known.get(_SCRIPT, _SCRIPT_IN_IMAGE), _VENDOR: known.get(_VENDOR, "nvidia.com")}
    if _SCRIPT in known:
        return {}
    files = filter(None, [known.get(_YARN_FILES), _OUR_SCRIPT.as_uri()])
    return {_SCRIPT: f"./{_OUR_SCRIPT.name}", _YARN_FILES: ",".join(files)}


def _mib(conf: Mapping[str, str], key: str) -> float:
    if not (size := re.fullmatch(r"(\d+)(b|[kmgt]?)b?", conf.get(key, "0").strip().lower())):
        raise ConfigurationError(f"{key} must be a size such as 512m or 8g, not {conf[key]!r}.")
    return int(size[1]) * _MIB_IN[size[2]]
