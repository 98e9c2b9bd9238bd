"""Checks that need a real NVIDIA GPU, and neither Airflow nor Spark.

They are collected only when named: make test-gpu
"""

import pytest


@pytest.fixture(scope="session", autouse=True)
def gpus():
    """The healthy ones. Without any, every test fails."""
    from airflow_torch.gpu.inventory import list_gpus

    found = [gpu for gpu in list_gpus() if gpu.healthy]
    assert found, "These tests need a GPU."
    return found
