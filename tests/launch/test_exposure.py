"""What the ranks are given, and what they open to others."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from airflow.sdk.exceptions import AirflowFailException
from safetensors.torch import save_file

from airflow_torch import features
from tests.support.prepare import run_prepare, stored
from tests.support.training import Task

LISTENERS = """
    import json, os, psutil, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    agent = psutil.Process().parent().parent()
    if not dist.get_rank():
        sockets = [one for process in (agent, *agent.children(True)) for one in process.net_connections()]
        print("listening", json.dumps([one.laddr.ip for one in sockets if one.status == "LISTEN"]))
        print("GPUs", repr(os.environ["CUDA_VISIBLE_DEVICES"]))
    dist.barrier()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError("once")
    dist.destroy_process_group()
"""


def test_a_job_on_one_node_listens_on_loopback_only_and_sees_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    task = Task(tmp_path, LISTENERS, nproc_per_node=2, max_restarts=1)

    task.run()

    rounds = [json.loads(found) for found in re.findall(r"listening (\[.*\])", task.log)]
    assert [set(addresses) for addresses in rounds] == [{"127.0.0.1"}] * 2
    assert "GPUs ''" in task.log
    assert "see no GPU unless gpus_per_node asks for some" in task.log


@pytest.fixture
def model(tmp_path):
    save_file({"weight": torch.ones(1)}, file := tmp_path / "model.safetensors")
    return str(file)


def test_a_script_gets_start_from_and_the_gpus_that_env_names(tmp_path, model):
    source = "import os, sys; print('given', sys.argv[1], os.environ['CUDA_VISIBLE_DEVICES'])"
    arguments = {"args": ["--init=${AIRFLOW_TORCH_START_FROM}"], "env": {"CUDA_VISIBLE_DEVICES": "3"}}
    task = Task(tmp_path / "dags", source, start_from=model, **arguments)

    task.run()

    assert f"given --init={model} 3" in task.log
    assert "see no GPU" not in task.log


def test_a_script_that_ignores_start_from_fails(tmp_path, model):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/other_dag.py").write_text("args = ['${AIRFLOW_TORCH_START_FROM}']")
    with pytest.raises(AirflowFailException, match=r"never took up start_from.*AIRFLOW_TORCH_START_FROM"):
        Task(tmp_path / "dags", "pass", start_from=model).run()


def test_weights_that_a_script_saves_by_itself_have_their_ids_checked(tmp_path, model):
    def prepared(cities, **arguments):
        pq.write_table(pa.table({"city": list(cities)}), source := tmp_path / f"{cities}.parquet")
        return run_prepare(
            tmp_path / "w", source, features={"city": features.Categorical(["city"])}, **arguments
        )

    task = Task(tmp_path / "dags", f"import shutil; shutil.copy({model!r}, 'model.safetensors')")
    monday = task.run(dataset=prepared("bcd"))

    with pytest.raises(AirflowFailException, match="fitted_from"):
        task.run(dataset=prepared("abc"), start_from=monday)
    assert stored(prepared("abc", fitted_from=monday)) == {"city": [[5], [2], [3]]}
