"""Finds torch's number for a GPU that was leased or allocated."""

import os
import socket

import torch

from airflow_torch.errors import ConfigurationError
from airflow_torch.gpu.inventory import match_gpus, read_gpus


def cuda_device(entry: str) -> torch.device:
    """`entry` is an index or a UUID, as for CUDA_VISIBLE_DEVICES.

    That variable is read only once, and Spark may give this process another GPU for its next task.
    """
    host = socket.gethostname()
    for gpu in match_gpus(entry, read_gpus(host))[:1]:
        if gpu.is_mig and not torch.cuda.is_initialized():
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid  # CUDA shows a process just one instance
            if torch.cuda.is_available():
                return torch.device("cuda", 0)
        for index in range(torch.cuda.device_count()):
            if gpu.uuid.lower().endswith(str(torch.cuda.get_device_properties(index).uuid).lower()):
                return torch.device("cuda", index)
    raise ConfigurationError(
        f"The task was given the GPU {entry} on {host}, which is not among the {torch.cuda.device_count()} "
        f"that torch {torch.__version__} sees. Install a CUDA build of torch that suits the driver, or leave "
        "gpus_per_node out."
    )
