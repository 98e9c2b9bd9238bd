"""The page's files, saved where their first lines say, through a real Airflow."""

import runpy
from importlib.metadata import entry_points

import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.docs.manual import result_keys
from tests.support.airflow_cli import new_home, run_dag


@pytest.mark.slow
@pytest.mark.samples("getting-started#a-table", "getting-started#the-dag", "getting-started#the-script")
def test_from_a_table_to_predictions(stage, tmp_path_factory, monkeypatch, capsys):
    sources = [stage.source(index) for index in range(3)]
    tables, _, script = (stage.write(text.partition("\n")[0].removeprefix("# "), text) for text in sources)
    stage.write("dags/.airflowignore", "scripts/\n")
    runpy.run_path(str(tables))
    home = new_home(tmp_path_factory, stage.folder / "dags")

    run = run_dag(home, "churn")

    assert run.succeeded, run.log
    trained = run.results["train"]
    assert trained["metrics"]["valid_accuracy"] > 0.85
    assert trained["uri"].startswith(f"{home.folder}/airflow-torch/runs/churn/")
    assert trained["model_uri"].endswith("/train/1/try-1/output/model.safetensors")
    for task, heading in {"repartition": "datasets", "train": "training", "predict": "predictions"}.items():
        assert set(run.results[task]) == result_keys(heading)
        assert run.results[task]["uri"].removesuffix("/train") in run.log

    current = pyarrow.csv.read_csv(stage.folder / "dags/data/current.csv").to_pandas()
    chances = pq.read_table(stage.folder / "dags/data/chances/predictions.parquet").to_pandas()
    assert list(chances) == ["id", "chance_of_leaving"]
    assert sorted(chances["id"]) == list(current["id"])
    both = current.merge(chances)
    assert both["chance_of_leaving"].corr(both["monthly_fee"] - both["months"]) > 0.5

    # The ways to debug.
    prepared = run.results["prepare"]["uri"]
    command = entry_points(group="console_scripts")["airflow-torch"].load()
    assert command(["inspect", prepared]) == 0
    assert "categories" in capsys.readouterr().out
    monkeypatch.setenv("AIRFLOW_TORCH_DATASET", prepared)
    runpy.run_path(str(script), run_name="__main__")
    assert (stage.folder / "airflow-torch-output/model.safetensors").exists()
