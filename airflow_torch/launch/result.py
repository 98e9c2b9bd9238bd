"""What a training task returns."""

from collections.abc import Mapping
from typing import Any

from airflow_torch.launch.run_folders import TrainingAttempt
from airflow_torch.node.job import JobSpec
from airflow_torch.workspace.layout import MODEL_NAME

RESULT_VERSION = 1


def training_result(this: TrainingAttempt, job: JobSpec, reported: Mapping[str, Any]) -> dict[str, Any]:
    """`reported` is what rank 0 said at its end."""
    model = this.output / MODEL_NAME
    return {
        "version": RESULT_VERSION,
        "uri": this.run.uri,
        "output_uri": this.output.uri,
        "model_uri": model.uri if model.exists() else None,
        "metrics": reported.get("metrics", {}),
        "steps": reported.get("steps", 0),
        "world_size": job.world_size,
        "resumed_from": reported.get("resumed_from"),
        "stats": reported.get("stats", {}),
    }
