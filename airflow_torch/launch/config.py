"""How a training task asks to be run: its checked settings, and the launcher that they name."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.registry import LauncherChoice, choose_launcher
from airflow_torch.settings.arguments import as_float
from airflow_torch.settings.strategies import as_strategy
from airflow_torch.settings.validation import Arguments, Size


def _as_seconds(value: Any) -> float:
    return as_float(
        "orphan_timeout", value.total_seconds() if isinstance(value, timedelta) else value, minimum=5
    )


class LaunchConfig(Arguments):
    launcher: Annotated[LauncherChoice, PlainValidator(lambda choice: choice)]
    deferrable: bool = False
    orphan_timeout: Annotated[Any, PlainValidator(_as_seconds)] = 7200.0
    nnodes: int = Field(ge=1, le=1024)
    gpus_per_node: int = Field(0, ge=0)
    nproc_per_node: int = Field(
        default_factory=lambda checked: checked.get("gpus_per_node") or 1, validate_default=True, ge=1, le=256
    )
    stage: bool
    min_gpu_memory: Size | None = None
    max_restarts: int = Field(ge=0)
    grace_period: float = Field(ge=0)
    hang_timeout: float | None = Field(None, ge=0)
    slot_timeout: float | None = Field(None, ge=0)
    strategy: Annotated[dict[str, Any] | None, PlainValidator(as_strategy)]
    collect_stats: bool
    tensorboard: bool
    resume: Literal["auto", "always", "never"] = "auto"

    @classmethod
    def of(cls, operator: Any, dag_folder: Path) -> Self:
        return cls.from_operator(operator, launcher=choose_launcher(operator.launcher, dag_folder))

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.nnodes > 1 and self.launcher.kind.runs_on_worker:
            raise ConfigurationError(
                f"The local launcher has one node, and nnodes is {self.nnodes}. Set it to 1, or give the "
                'task another launcher, such as "spark".'
            )
        if 0 < self.gpus_per_node < self.nproc_per_node:
            raise ConfigurationError(
                f"nproc_per_node is {self.nproc_per_node} and gpus_per_node {self.gpus_per_node}, but NCCL "
                "needs a GPU for each rank. Leave nproc_per_node out."
            )
        return self

    @property
    def needs_training_library(self) -> bool:
        """Whether it has a setting that only `training.start` acts on."""
        return self.collect_stats or (self.strategy is not None and self.strategy["name"] != "ddp")
