"""Decorated functions under real torchrun."""

from pathlib import Path

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch.errors import UserCodeError
from tests.support.training import regression_dataset

SECRET = "dummy-secret-of-the-function"

FAILS_ONCE = """
    import os

    def command_lines():
        import psutil
        rank = psutil.Process()
        return [" ".join(process.cmdline()) for process in (rank, *rank.parents()[:2])]

    @task.torchrun
    def train(password, try_number) -> float:
        import torch
        from airflow_torch import training

        print("the password is", password)
        with training.start() as run:
            rows = run.loader("train", global_batch_size=40)
            model = run.wrap(torch.nn.Linear(3, 1, dtype=torch.float64))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            run.resume(model=model, optimizer=optimizer, data=rows)
            for batch in rows:
                run.backward(loss := (model(batch["x"]).squeeze(1) - batch["y"]).square().mean())
                run.step(optimizer)
                run.checkpoint(every=3)
                if try_number == 1 and run.global_step == 4:
                    os.remove(__file__)  # the traceback needs no DAG file
                    raise RuntimeError(password)  # a line of the DAG file
            run.save_model(model)
        return {"loss": loss, "echo": password, "seen": any(password in line for line in command_lines())}
"""

LOADS_IN_WORKERS = """
    import torch

    class Squares(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, index): return index**2

    @task.torchrun(nproc_per_node=2, code="lib")
    def train():
        import os, rules

        if os.environ["RANK"] != "0":
            return object()  # only rank 0's value has to suit an XCom
        batches = torch.utils.data.DataLoader(
            Squares(), 2, num_workers=1, multiprocessing_context="spawn",
            collate_fn=lambda rows: torch.tensor(rows) * rules.FACTOR,
        )
        return list(batches)
"""


@pytest.mark.slow
def test_a_retry_resumes_and_returns_the_value_but_no_secret(dag_file, rendered, tmp_path):
    dataset = regression_dataset(tmp_path / "data")

    def run(try_number, source=FAILS_ONCE):
        train = dag_file(source).train.override(dataset=dataset)
        operator, context = rendered(lambda: train(SECRET), try_number)
        context["ti"].max_tries = 1
        return operator.execute(context)

    with pytest.raises(
        UserCodeError, match=r"raise RuntimeError\(password\)  # a line of the DAG"
    ) as failure:
        run(1)
    result = run(2, FAILS_ONCE.replace('"echo"', '"deployed since"'))

    assert SECRET not in str(failure.value)
    assert "rank.py" not in str(failure.value)
    assert (result["resumed_from"], result["steps"]) == (3, 5)
    assert type(result["value"].pop("loss")) is float
    assert result["value"] == {"echo": "***", "seen": False}
    assert Path(result["model_uri"]).exists()
    stored = [file.read_bytes() for file in (tmp_path / "workspace").rglob("*") if file.is_file()]
    assert SECRET.encode() not in b"".join(stored)


@pytest.mark.slow
def test_on_spark_a_dataloader_spawns_workers_and_rank_0_gives_the_value(dag_file, rendered, tmp_path):
    train = dag_file(LOADS_IN_WORKERS).train.override(launcher="spark")
    (tmp_path / "dags/lib").mkdir()
    (tmp_path / "dags/lib/rules.py").write_text("FACTOR = 10")

    operator, context = rendered(train)

    assert operator.execute(context)["value"] == [[0, 10], [40, 90]]


@pytest.mark.slow
def test_a_value_that_suits_no_xcom_fails_without_retries(dag_file, rendered):
    operator, context = rendered(dag_file("@task.torchrun\ndef train(): return {'model': object()}").train)

    with pytest.raises(AirflowFailException, match=r"value\['model'\] is a object.*run.save_model"):
        operator.execute(context)
