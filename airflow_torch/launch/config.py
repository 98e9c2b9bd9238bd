"""How a training task asks to be run: its checked settings, and the launcher that they name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.launcher import Launcher
from airflow_torch.launch.local import LocalLauncher
from airflow_torch.launch.resume import RESUME_MODES
from airflow_torch.launch.spark import SparkLauncher
from airflow_torch.settings.arguments import as_bool, as_bytes, as_choice, as_float, as_int, is_unset
from airflow_torch.settings.strategies import as_strategy

LAUNCHERS: dict[str, Launcher] = {"local": LocalLauncher(), "spark": SparkLauncher()}
MOST_NODES = 1024
MOST_RANKS_PER_NODE = 256


@dataclass(frozen=True)
class LaunchConfig:
    launcher: Launcher
    stage: bool
    nnodes: int
    nproc_per_node: int
    gpus_per_node: int
    min_gpu_memory: int | None
    max_restarts: int
    grace_period: float
    hang_timeout: float | None
    slot_timeout: float | None
    strategy: dict[str, Any] | None
    collect_stats: bool
    tensorboard: bool
    resume: str

    @classmethod
    def from_arguments(cls, given: Mapping[str, Any]) -> "LaunchConfig":
        """From the operator's rendered arguments, by name."""
        launcher = LAUNCHERS[as_choice("launcher", given["launcher"], tuple(LAUNCHERS))]
        nodes = as_int("nnodes", given["nnodes"], minimum=1, maximum=MOST_NODES)
        if nodes > 1 and launcher.runs_on_worker:
            raise ConfigurationError('The local launcher has one node. Set nnodes=1, or launcher="spark".')
        ranks, gpus = _ranks_and_gpus(given["nproc_per_node"], given["gpus_per_node"])
        memory = given["min_gpu_memory"]
        return cls(
            launcher=launcher,
            stage=as_bool("stage", given["stage"]),
            nnodes=nodes,
            nproc_per_node=ranks,
            gpus_per_node=gpus,
            min_gpu_memory=None if is_unset(memory) else as_bytes("min_gpu_memory", memory),
            max_restarts=as_int("max_restarts", given["max_restarts"], minimum=0),
            grace_period=as_float("grace_period", given["grace_period"], minimum=0),
            hang_timeout=_optional_seconds("hang_timeout", given["hang_timeout"]),
            slot_timeout=_optional_seconds("slot_timeout", given["slot_timeout"]),
            strategy=as_strategy(given["strategy"]),
            collect_stats=as_bool("collect_stats", given["collect_stats"]),
            tensorboard=as_bool("tensorboard", given["tensorboard"]),
            resume=as_choice(
                "resume", "auto" if is_unset(given["resume"]) else given["resume"], RESUME_MODES
            ),
        )

    @property
    def needs_library(self) -> bool:
        """Whether it has a setting that only `training.start` acts on."""
        return self.collect_stats or (self.strategy is not None and self.strategy["name"] != "ddp")


def _ranks_and_gpus(ranks: Any, gpus: Any) -> tuple[int, int]:
    gpus = 0 if is_unset(gpus) else as_int("gpus_per_node", gpus, minimum=0)
    ranks = (gpus or 1) if is_unset(ranks) else ranks
    ranks = as_int("nproc_per_node", ranks, minimum=1, maximum=MOST_RANKS_PER_NODE)
    if 0 < gpus < ranks:
        raise ConfigurationError(
            f"nproc_per_node is {ranks} and gpus_per_node {gpus}, but NCCL needs a GPU for each rank. "
            "Leave nproc_per_node out."
        )
    return ranks, gpus


def _optional_seconds(name: str, value: Any) -> float | None:
    return None if is_unset(value) else as_float(name, value, minimum=0)
