"""The examples' forms, filled in with more than this host has."""

import runpy

import pytest
from airflow.sdk.exceptions import AirflowFailException

from tests.support.airflow_cli import CHECKOUT
from tests.support.nvml import pretend_gpus
from tests.support.training import Task


@pytest.mark.parametrize(
    ("file", "filled", "cure", "fields"),
    [
        ("flights", {"nodes": 2}, "Set it to 1", 'nnodes comes from "Nodes"'),
        ("flights", {"gpus_per_node": 1}, "Set gpus_per_node to 0", 'gpus_per_node comes from "GPUs"'),
        ("ner", {"use_gpus": True}, "Set gpus_per_node to 0", 'comes from "Ranks" and "Use GPUs"'),
    ],
)
def test_an_error_names_the_fields_of_the_form(tmp_path, monkeypatch, file, filled, cure, fields):
    for name, value in pretend_gpus(tmp_path / "driver", 0).items():
        monkeypatch.setenv(name, value)
    train = runpy.run_path(CHECKOUT / f"dags/{file}.py")["shards"].dag.get_task("train")
    train.workspace, train.dataset, train.args = str(tmp_path / "workspace"), None, []
    context = Task(tmp_path).context | {"params": train.params.dump() | filled}
    train.render_template_fields(context)

    advice = f"{cure}.* In the form that starts a run, .*{fields}.$"
    with pytest.raises(AirflowFailException, match=advice) as caught:
        type(train).execute.__wrapped__(train, context)

    assert "min_gpu_memory" not in str(caught.value)
