"""What Airflow's provider discovery reads. It runs while Airflow loads, so it imports nothing of Airflow."""

from typing import Any

_INTEGRATION = "PyTorch"


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-torch",
        "name": "Airflow Torch",
        "description": "Takes tables, images and text to trained PyTorch models.",
        "operators": [
            {
                "integration-name": _INTEGRATION,
                "python-modules": [
                    "airflow_torch.operators.cleanup",
                    "airflow_torch.operators.predict",
                    "airflow_torch.operators.prepare",
                    "airflow_torch.operators.publish",
                    "airflow_torch.operators.repartition",
                    "airflow_torch.operators.torchrun",
                ],
            }
        ],
        "task-decorators": [
            {"name": "torchrun", "class-name": "airflow_torch.decorators.torchrun.torchrun_task"}
        ],
        "sensors": [{"integration-name": _INTEGRATION, "python-modules": ["airflow_torch.sensors.gpu"]}],
        "triggers": [{"integration-name": _INTEGRATION, "python-modules": ["airflow_torch.triggers.job"]}],
        "hooks": [{"integration-name": _INTEGRATION, "python-modules": ["airflow_torch.hooks.spark_torch"]}],
        "config": {
            "airflow_torch": {
                "description": "Settings of the airflow-torch provider.",
                "options": {
                    "workspace": {
                        "description": (
                            "The path or URI that datasets, checkpoints and models go under, for tasks\n"
                            "that name no workspace. If empty, the folder airflow-torch in AIRFLOW_HOME,\n"
                            "which is refused under an executor whose disk ends with the task.\n"
                        ),
                        "version_added": "0.1.0",
                        "type": "string",
                        "example": "/mnt/shared/airflow-torch",
                        "default": "",
                    }
                },
            }
        },
    }
