"""From a Spark table to a trained PyTorch model, as Airflow tasks.

Names load on first use: provider discovery and the training nodes import this package too.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from airflow_torch import errors, features, training
    from airflow_torch.hooks.spark_torch import SparkTorchHook
    from airflow_torch.inference.predictor import load_predictor
    from airflow_torch.operators.cleanup import CleanupOperator
    from airflow_torch.operators.predict import PredictOperator
    from airflow_torch.operators.prepare import PrepareOperator
    from airflow_torch.operators.publish import PublishOperator
    from airflow_torch.operators.repartition import RepartitionOperator
    from airflow_torch.operators.torchrun import TorchrunOperator
    from airflow_torch.sensors.gpu import GpuSensor
    from airflow_torch.settings.launchers import Kubernetes, Slurm
    from airflow_torch.settings.strategies import ParameterAveraging, ParameterSharing
    from airflow_torch.sources.open_dataset import open_dataset

__all__ = [
    "CleanupOperator",
    "GpuSensor",
    "Kubernetes",
    "ParameterAveraging",
    "ParameterSharing",
    "PredictOperator",
    "PrepareOperator",
    "PublishOperator",
    "RepartitionOperator",
    "Slurm",
    "SparkTorchHook",
    "TorchrunOperator",
    "errors",
    "features",
    "load_predictor",
    "open_dataset",
    "training",
]

_MODULES = {
    "CleanupOperator": "operators.cleanup",
    "GpuSensor": "sensors.gpu",
    "Kubernetes": "settings.launchers",
    "ParameterAveraging": "settings.strategies",
    "ParameterSharing": "settings.strategies",
    "PredictOperator": "operators.predict",
    "PrepareOperator": "operators.prepare",
    "PublishOperator": "operators.publish",
    "RepartitionOperator": "operators.repartition",
    "Slurm": "settings.launchers",
    "SparkTorchHook": "hooks.spark_torch",
    "TorchrunOperator": "operators.torchrun",
    "load_predictor": "inference.predictor",
    "open_dataset": "sources.open_dataset",
}


def __getattr__(name: str) -> Any:
    if module := _MODULES.get(name):
        if find_spec(f"{__name__}.{module.partition('.')[0]}") is None:
            raise ImportError(
                f"{name} needs Airflow, so it is not part of airflow-torch-runtime. Where DAGs run, "
                "install airflow-torch instead."
            )
        return getattr(import_module(f"{__name__}.{module}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
