"""Strategies as arguments: refused when the DAG is parsed, or once rendered."""

import gzip

import numpy as np
import pytest
from airflow.sdk import DAG

from airflow_torch import ParameterAveraging, ParameterSharing, TorchrunOperator
from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.strategies import as_strategy
from tests.support.airflow_cli import CHECKOUT, new_home, run_dag
from tests.support.training import Task


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (ParameterAveraging, "averaging_frequency", 0),
        (ParameterAveraging, "averaging_frequency", 2.5),
        (ParameterAveraging, "average_optimizer_state", "perhaps"),
        (ParameterSharing, "update_threshold", 0),
        (ParameterSharing, "update_threshold", 1e-6),
        (ParameterSharing, "min_threshold", -1),
        (ParameterSharing, "threshold_step", float("nan")),
        (ParameterSharing, "step_trigger", 101),
        (ParameterSharing, "step_delay", -1),
        (ParameterSharing, "shake_frequency", -1),
        (ParameterSharing, "reduce", "max"),
        (ParameterSharing, "target_density", 5),
    ],
)
def test_a_setting_out_of_range_is_refused_when_parsed_or_once_rendered(tmp_path, kind, name, value):
    with pytest.raises(ConfigurationError, match=name):
        kind(**{name: value})

    with DAG("dag"):
        operator = TorchrunOperator(task_id="train", script="x", strategy=kind(**{name: "{{ params.v }}"}))
    operator.render_template_fields({"params": {"v": value}})
    with pytest.raises(Exception, match=name) as raised:
        Task(tmp_path, "", strategy=operator.strategy).run()
    assert type(raised.value).__name__ == "AirflowFailException"


def test_a_misspelt_name_is_refused_when_parsed():
    with pytest.raises(ConfigurationError, match="'powersgd', not 'power-sgd'"):
        TorchrunOperator(task_id="train", script="x", strategy="power-sgd")


def test_rendered_text_gives_the_same_settings_as_numbers():
    rendered = ParameterSharing(update_threshold="0.001", step_delay="50", target_density="None")
    assert as_strategy(rendered) == as_strategy(" Sharing ") == as_strategy(ParameterSharing())


def test_a_script_that_cannot_take_a_strategy_is_told_so(tmp_path):
    task = Task(tmp_path, "print('unchanged')", strategy="sharing")
    task.run()
    assert "had no effect" in task.log


@pytest.mark.slow
def test_the_example_takes_its_strategy_from_the_form(tmp_path, tmp_path_factory):
    for name, rows in {"train": 1024, "t10k": 100}.items():
        labels = np.arange(rows, dtype=np.uint8) % 10
        pixels = (np.arange(784) % 10 == labels[:, None]).astype(np.uint8) * 255
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
        (tmp_path / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    form = {"folder": str(tmp_path), "strategy": "sharing", "epochs": 3, "ranks": 1, "collect_stats": True}

    run = run_dag(new_home(tmp_path_factory, CHECKOUT / "dags"), "fashion", form)

    assert run.succeeded, run.log
    result = run.results["train"]
    assert (result["metrics"]["accuracy"], result["stats"]["strategy"]) == (1, "sharing")
    assert result["stats"]["timeline_uri"].endswith("timeline.json")
