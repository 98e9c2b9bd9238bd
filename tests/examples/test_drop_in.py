import json

import pytest
from safetensors.numpy import load_file

from tests.support.airflow_cli import CHECKOUT, new_home, run_dag


@pytest.mark.slow
def test_training_reads_what_spark_submit_wrote(tmp_path_factory):
    env = {"AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": "local[2]"})}
    home = new_home(tmp_path_factory, CHECKOUT / "dags", env=env)

    run = run_dag(home, "drop_in", {"ranks": 1})

    assert run.succeeded, run.log
    assert len(list(home.folder.glob("data/trips/*/_SUCCESS"))) == 1
    assert not (home.folder / "airflow-torch/datasets").exists()  # nothing was copied
    tariff = load_file(run.results["train"]["model_uri"])
    assert [*tariff["weight"][0], *tariff["bias"]] == pytest.approx([2.5, 0.5, 3], abs=0.05)
