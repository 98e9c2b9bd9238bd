"""What a training script uses. The script owns the loop."""

from airflow_torch.inference.weights import load_model
from airflow_torch.loading.loader import Loader
from airflow_torch.loading.protocol import BatchInfo, ResumableLoader, active_listener
from airflow_torch.training.run import Run, start

__all__ = ["BatchInfo", "Loader", "ResumableLoader", "Run", "active_listener", "load_model", "start"]
