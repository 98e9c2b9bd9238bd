"""The scripts of the guide, killed and retried, with their data and their checkpoints on S3."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from airflow_torch.errors import AirflowTorchError
from airflow_torch.storage.location import Location
from tests.support.datasets import write_dataset
from tests.support.training import Task, regression_rows

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[3] / "docs/guides/frameworks.md"
LIGHTNING, TRAINER = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
ROWS = (
    regression_rows(101)
    .append_column("input_ids", [[[row % 90 + 1] * (row % 5 + 1) for row in range(101)]])
    .append_column("label", [[row % 2 for row in range(101)]])
)
# In the second epoch, whatever the number of ranks.
KILL = """
import itertools, json, os, signal
from torch.optim.optimizer import register_optimizer_step_post_hook
def kill(*_, steps=itertools.count(1)):
    is_first = json.loads(os.environ["AIRFLOW_TORCH_SETTINGS"])["attempt"] == 1
    if is_first and os.environ["RANK"] == "0" and next(steps) == 3 + -(-13 // int(os.environ["WORLD_SIZE"])):
        os.kill(os.getpid(), signal.SIGKILL)
register_optimizer_step_post_hook(kill)
"""


@pytest.fixture(autouse=True)
def _connection(s3, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_STORE", s3.connection)


def retried(folder, s3, source, ranks):
    workspace = f"{s3.uri}/{folder.name}"
    dataset = write_dataset(workspace, {"train": ROWS}, options=s3.options).uri
    settings = {"workspace": workspace, "storage_conn_id": "store", "nproc_per_node": ranks}
    task = Task(folder, KILL + source, dataset=dataset, **settings)
    with pytest.raises(AirflowTorchError, match="SIGKILL"):
        task.run()
    result = task.run()
    return result, load(Location.parse(result["model_uri"], s3.options).read_bytes()), task.log


@pytest.mark.parametrize("source", [LIGHTNING, TRAINER], ids=["lightning", "trainer"])
def test_one_rank_ends_as_the_plain_script_does_outside_the_operator(tmp_path, s3, source):
    result, weights, _ = retried(tmp_path, s3, source, 1)
    assert (result["resumed_from"], result["steps"]) == (14, 39)

    (plain := tmp_path / "plain").mkdir()
    model = "trainer.model.state_dict()"
    (plain / "train.py").write_text(f"{source}    import torch; torch.save({model}, 'weights.pt')\n")
    env = {**os.environ, "AIRFLOW_TORCH_DATASET": write_dataset(tmp_path, {"train": ROWS}).uri}
    subprocess.run([sys.executable, "train.py"], cwd=plain, env=env, check=True)
    torch.testing.assert_close(weights, dict(torch.load(plain / "weights.pt")), rtol=0, atol=0)
    assert not [*plain.rglob("receipt.json"), *plain.glob("airflow-torch*")]


def test_pytorch_lightning_on_two_ranks_with_spawned_workers(tmp_path, s3):
    spawning = "batch_size=None, num_workers=2, persistent_workers=True, multiprocessing_context='spawn'"
    source = LIGHTNING.replace("import lightning", "import pytorch_lightning as lightning")
    source = re.sub(r"return (Loader.*)", rf"return torch.utils.data.DataLoader(\1, {spawning})", source)
    source = source.replace(
        "return loss", "print('rows', self.current_epoch, batch['id'].tolist()); return loss"
    )
    result, _, log = retried(tmp_path, s3, source, 2)
    assert (result["resumed_from"], result["steps"]) == (8, 21)
    rest, last = (re.findall(r"\d+", "".join(re.findall(rf"rows {n} (.*)", log))) for n in (1, 2))
    assert len(rest) == len(set(rest)) == 101 - 16
    assert sorted(map(int, last)) == list(range(101))
