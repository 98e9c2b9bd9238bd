"""Operators' arguments: the spellings that are taken, the errors, and that nodes need no pydantic."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_torch import CleanupOperator, RepartitionOperator, TorchrunOperator
from airflow_torch.cleanup.retention import CleanupConfig
from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.config import LaunchConfig
from airflow_torch.operators.repartition import RepartitionArguments


def check(**given):
    for model, operator in [
        (LaunchConfig, TorchrunOperator),
        (RepartitionArguments, RepartitionOperator),
        (CleanupConfig, CleanupOperator),
    ]:
        if given.keys() <= model.model_fields.keys():
            task = operator(task_id="t", **given)
            return model.of(task, Path()) if model is LaunchConfig else model.from_operator(task)
    raise KeyError(given)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("max_restarts", "4.0", 4),
        ("nproc_per_node", " 8 ", 8),
        ("nproc_per_node", "None", 1),
        ("gpus_per_node", "", 0),
        ("grace_period", 3, 3.0),
        ("hang_timeout", "None", None),
        ("stage", "YES", True),
        ("min_gpu_memory", "64MiB", 64 << 20),
        ("resume", " Never ", "never"),
        ("resume", None, "auto"),
        ("key", "id", ("id",)),
        ("seed", str(-(2**63)), -(2**63)),
    ],
)
def test_rendered_text_becomes_a_plain_value(name, given, expected):
    value = getattr(check(**{name: given}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("ranks", [None, ""])
def test_there_is_a_rank_for_each_gpu_by_default(ranks):
    assert check(gpus_per_node="4", nproc_per_node=ranks).nproc_per_node == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"nnodes": True}, "nnodes must be a whole number, not True."),
        ({"nnodes": "0"}, "nnodes must be at least 1, not 0."),
        ({"nnodes": 2}, "The local launcher has one node, and nnodes is 2."),
        ({"gpus_per_node": "x"}, "gpus_per_node must be a whole number, not 'x'."),
        ({"gpus_per_node": 300}, "nproc_per_node must be at most 256, not 300."),
        ({"gpus_per_node": 1, "nproc_per_node": 2}, "nproc_per_node is 2 and gpus_per_node 1"),
        ({"grace_period": "nan"}, "grace_period must be a number, not 'nan'."),
        ({"hang_timeout": "-1"}, "hang_timeout must be at least 0, not -1.0."),
        ({"stage": "on"}, "stage must be True or False, not 'on'."),
        ({"launcher": "ray"}, "launcher must be one of 'local', 'spark', 'slurm', 'kubernetes', not 'ray'."),
        ({"resume": "Yes"}, "resume must be one of 'auto', 'always', 'never', not 'Yes'."),
        ({"seed": 2**63}, f"seed must be at most {2**63 - 1}, not {2**63}."),
        ({"key": []}, "key must be a column's name, or a list of names, not []."),
        ({"dry_run": ""}, "dry_run must be True or False, not ''."),
        ({"grace_hours": "None"}, "grace_hours must be a number, not 'None'."),
    ],
)
def test_a_wrong_argument_is_named(given, message):
    with pytest.raises(ConfigurationError) as raised:
        check(**given)
    assert str(raised.value).startswith(message)


def test_a_config_for_spark_loads_without_pydantic(tmp_path):
    (source := tmp_path / "rows.csv").write_text("id\n1\n")
    places = {"source": str(source), "workspace": tmp_path / "workspace"}
    config = RepartitionOperator(task_id="t", key="id", shard_size="1MiB", **places)._config()
    script = "import pickle, sys; sys.modules['pydantic'] = None; pickle.load(sys.stdin.buffer)"

    loaded = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(config), check=False)

    assert loaded.returncode == 0
