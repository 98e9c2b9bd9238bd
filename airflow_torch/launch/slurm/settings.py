"""Checks a rendered `Slurm`, and turns it and a job into sbatch's options."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.node.job import JobSpec
from airflow_torch.settings.arguments import as_bytes, as_int, is_unset, must_be
from airflow_torch.settings.launchers import Slurm

Options = dict[str, str | None]  # by sbatch's long names; None for one that takes no value

_OURS = {
    "nodes": "nnodes",
    "ntasks": "nproc_per_node",
    "ntasks-per-node": "nproc_per_node",
    "export": "env",
    **dict.fromkeys(("job-name", "output", "error", "input", "open-mode", "export-file", "get-user-env")),
    **dict.fromkeys(("array", "wrap", "wait", "test-only", "quiet", "no-requeue")),
}
_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}
_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite", re.IGNORECASE)
_LEAST_MEMORY = 16 << 20


@dataclass(frozen=True)
class SlurmSettings:
    conn_id: str | None
    options: Options
    setup: str = field(repr=False)


def check_slurm(given: Slurm) -> SlurmSettings:
    named: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "partition": (given.partition, str),
        "account": (given.account, str),
        "time": (given.time_limit, _as_time),
        "cpus-per-task": (given.cpus_per_node, lambda count: as_int("cpus_per_node", count, minimum=1)),
        "mem": (given.memory_per_node, _as_memory),
    }
    options: Options = {
        name: str(check(value)) for name, (value, check) in named.items() if not is_unset(value)
    }
    more = _as_options(given.options)
    if twice := sorted(options.keys() & more.keys()):
        raise ConfigurationError(f"Slurm's options has {twice[0]}, which another of its arguments sets too.")
    setup = "\n".join(given.setup) if isinstance(given.setup, list | tuple) else given.setup
    settings = SlurmSettings(
        None if is_unset(given.conn_id) else str(given.conn_id),
        options | more,
        "" if is_unset(setup) else str(setup),
    )
    if any("\0" in (text or "") for text in [settings.setup, *settings.options.values()]):
        raise ConfigurationError("An argument of Slurm holds a NUL, which no command can take.")
    return settings


def job_options(job: JobSpec, settings: SlurmSettings, name: str, output: str, comment: str) -> list[str]:
    """Each node runs one task: our agent."""
    given, defaults = settings.options, Options(comment=comment)
    if not {"cpus-per-task", "cpus-per-gpu"} & given.keys():
        # With GPUs only a floor, since a number would override the cluster's own for each GPU.
        defaults["mincpus" if job.gpus_per_node else "cpus-per-task"] = str(job.nproc_per_node)
    options = defaults | given
    if job.gpus_per_node and not _GPU_OPTIONS & given.keys() and "gpu" not in (given.get("gres") or ""):
        options["gres"] = ",".join(filter(None, [f"gpu:{job.gpus_per_node}", given.get("gres")]))
    # Should a submit that seemed lost get through as well, the two jobs never run at once.
    options["dependency"] = ",".join(filter(None, ["singleton", given.get("dependency")]))
    options |= {"job-name": name, "nodes": str(job.nnodes), "ntasks-per-node": "1", "export": "ALL"}
    options |= {"output": output, "error": output, "open-mode": "append", "requeue": None, "parsable": None}
    options.pop("chdir", None)  # sbatch runs there
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def _as_options(given: Any) -> Options:
    if is_unset(given):
        return {}
    if isinstance(given, list | tuple):
        parts = (str(item).partition("=") for item in given)
        given = {name: value if equals else True for name, equals, value in parts}
    if not isinstance(given, Mapping):
        raise must_be("Slurm's options", 'a dict, such as {"qos": "high"}', given)
    options: Options = {}
    for key, value in given.items():
        name = str(key).removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise must_be("Each of Slurm's options", 'a long name of sbatch, such as "qos"', key)
        if name in _OURS:
            cure = f"Use the operator's {_OURS[name]}" if _OURS[name] else "Leave it out"
            raise ConfigurationError(f"Slurm's options has {name}, which the launcher decides. {cure}.")
        if not is_unset(value) and str(value) != "False":
            options[name] = None if str(value) == "True" else str(value)
    return options


def _as_time(value: Any) -> str:
    if isinstance(value, timedelta) and value > timedelta(0):
        return str(math.ceil(value.total_seconds() / 60))
    if not _TIME.fullmatch(text := str(value).strip()):
        raise must_be("time_limit", 'a timedelta, minutes, or like "4:00:00" or "2-12:00:00"', value)
    return text


def _as_memory(value: Any) -> str:
    if re.fullmatch(r"\d+[KMGT]|0", text := str(value).strip().upper()):  # as Slurm has it; 0 is all
        return text
    if (size := as_bytes("memory_per_node", value)) < _LEAST_MEMORY:
        raise must_be("memory_per_node", 'a size with its unit, such as "64G"', value)
    return f"{math.ceil(size / (1 << 20))}M"
