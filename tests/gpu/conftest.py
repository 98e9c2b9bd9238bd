"""Checks that need a real NVIDIA GPU, and neither Airflow nor Spark. They have not been run on one.

They are collected only when named: pytest tests/gpu --confcutdir tests/gpu
"""

from pathlib import Path

import pytest

HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    named = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return None if any(path.resolve().is_relative_to(HERE.resolve()) for path in named) else True


@pytest.fixture(scope="session", autouse=True)
def gpus():
    """The healthy ones. Without any, every test fails."""
    from airflow_torch.gpu.inventory import list_gpus

    found = [gpu for gpu in list_gpus() if gpu.healthy]
    assert found, "These tests need a GPU."
    return found
