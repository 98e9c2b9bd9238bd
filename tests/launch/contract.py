"""What holds on every launcher. A subclass gives `on_two_ranks`: the operator's arguments for its own."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, task
from airflow.sdk.log import mask_secret

from airflow_torch.errors import HangError, SignalError, UserCodeError
from airflow_torch.hooks import task_state
from tests.support.servers import eventually
from tests.support.training import Task, assert_same_training, fetched, plant, resumable_task, survivors

SECRET = "dummy-secret-of-the-contract"

UNCHANGED = """
    import json, os, pathlib, sys
    import pyarrow as pa, torch, torch.distributed as dist
    from rules import ids

    data, output, text = sys.argv[1:]
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    rows = [row for file in pathlib.Path(data, "valid").iterdir() for row in ids(pa.ipc.open_file(file))]
    print("seen", json.dumps([total.item(), text, rows, os.environ["API_KEY"]]))
    pathlib.Path(output, f"{dist.get_rank()}.txt").write_text("done")
    if dist.get_rank() == 1:
        pathlib.Path(output, "metrics.json").write_text('{"loss": 0.25}')
    dist.destroy_process_group()
"""


def mark_failed(running, monkeypatch):
    """As Airflow does it: the state changes, and then the task is killed."""
    run_id = running.context["ti"].run_id
    monkeypatch.setattr(task_state, "get_task_states", lambda *_, **__: {run_id: {"train": "failed"}})
    running.operator.on_kill()


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


class LauncherContract:
    def test_a_failure_a_stop_and_a_hang_are_each_told_and_resumed(
        self, on_two_ranks, tmp_path, dataset, unbroken, monkeypatch
    ):
        training = resumable_task(tmp_path, dataset, grace_period=5, **on_two_ranks)

        plant(tmp_path, 1, 3, "raise ValueError('bad fare')")
        with pytest.raises(UserCodeError, match=r"^Rank 1 on .* raised ValueError: bad fare\nTraceback"):
            training.run()

        (tmp_path / "control/pause").write_text("1")
        with ThreadPoolExecutor(1) as pool:
            training.lines.clear()
            stopped = pool.submit(training.run, grace_period=20)
            eventually(lambda: "[rank 1] step done" in training.log or stopped.done(), "live output")
            mark_failed(training, monkeypatch)
            with pytest.raises(SignalError, match="the task was killed"):
                stopped.result()
        (tmp_path / "control/pause").unlink()
        last = int(re.search(r"saved a last checkpoint at step (\d+)", training.log)[1])

        plant(tmp_path, 0, 14, "time.sleep(600)")
        with pytest.raises(HangError, match=r"(?s)^Rank 0 is stuck.*Rank 0 on .*Rank 1 on "):
            training.run(hang_timeout=8)
        assert f"Resumed from the checkpoint of step {last}," in training.log
        assert not survivors(tmp_path)

        result = training.run()
        assert_same_training(fetched(training.operator, result, tmp_path / "copy"), unbroken)

    def test_an_unchanged_script_gets_its_code_its_share_and_its_text(self, on_two_ranks, tmp_path, dataset):
        mask_secret(SECRET)
        text, code = 'it\'s "$(touch x)" `id`;\n%j {a} \\', tmp_path / "fares"
        arguments = {"args": ["${AIRFLOW_TORCH_DATA_DIR}", "${AIRFLOW_TORCH_OUTPUT}", text], "stage": True}
        arguments |= {"code": str(code), "env": {"API_KEY": SECRET}, "workspace": str(tmp_path / "workspace")}
        training = Task(code, UNCHANGED, dataset=dataset, **arguments | on_two_ranks)
        (code / "rules.py").write_text("def ids(file):\n    return file.read_all()['id'].to_pylist()\n")

        result = training.run()

        result = fetched(training.operator, result, tmp_path / "copy")
        seen = [json.loads(line.partition("seen")[2]) for line in training.lines if "] seen" in line]
        assert [(total, given, key) for total, given, _, key in seen] == [(3, text, "***")] * 2
        shares = {tuple(rows) for _, _, rows, _ in seen}
        assert len(shares) == on_two_ranks.get("nnodes", 1)
        assert sorted(row for share in shares for row in share) == list(range(37))
        written = sorted(file.name for file in Path(result["output_uri"]).iterdir())
        assert written == ["0.txt", "1.txt", "metrics.json"]
        assert (result["metrics"], result["restarts"]) == ({"loss": 0.25}, 0)
        assert SECRET.encode() not in stored_bytes(tmp_path / "copy")

    def test_a_function_trains_with_a_strategy_and_returns_its_value(self, on_two_ranks, tmp_path, dataset):
        @task.torchrun(
            dataset=dataset, strategy="averaging", **{"workspace": str(tmp_path / "w"), **on_two_ranks}
        )
        def train(password):
            import torch

            from airflow_torch import training

            with training.start() as run:
                model = run.wrap(torch.nn.Linear(3, 1, dtype=torch.float64))
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                for batch in run.loader("train", global_batch_size=20):
                    run.backward((model(batch["x"]).squeeze(1) - batch["y"]).square().mean())
                    run.step(optimizer)
                run.save_model(model)
            return {"echo": password, "python": list(sys.version_info[:2])}

        mask_secret(SECRET)
        with DAG("dag") as dag:
            operator = train(SECRET).operator
        dag.fileloc = str(tmp_path / "dags/dag.py")
        (tmp_path / "dags").mkdir()

        result = operator.execute({"ti": SimpleNamespace(dag_id="d", run_id="r", task_id="t", map_index=-1)})

        assert result["value"] == {"echo": "***", "python": list(sys.version_info[:2])}
        assert (result["steps"], result["world_size"], result["stats"]["strategy"]) == (10, 2, "averaging")
        fetched(operator, result, tmp_path / "copy")
        assert SECRET.encode() not in stored_bytes(tmp_path / "copy")
