"""What the Slurm launcher adds to a bare sbatch of torchrun: `python -m benchmarks.slurm_start`.

Both run one script on two nodes of a real Slurm, ours as a task of a real Airflow, over SSH. It takes root.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.turns import interleaved
from tests.support.scheduler import airflow_in
from tests.support.servers import eventually
from tests.support.slurm import slurm_cluster

SCRIPT = """
import json, pathlib, sys, time, torch
from airflow_torch import training

with training.start() as run:
    model = run.wrap(torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run.backward(model(torch.ones(3)).sum())
    run.step(optimizer)
    first_step = time.time()
    time.sleep(8)  # a deferred task is with its trigger by then
if run.rank == 0:
    pathlib.Path(sys.argv[1]).write_text(json.dumps([first_step, time.time()]))
"""


def bare(cluster: Any, script: Path, times: Path) -> list[float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=n1"]
    node = f"exec {shlex.join(torchrun)} --node-rank=$SLURM_NODEID {script} {times}"
    env = f"--export=ALL,GLOO_SOCKET_IFNAME=eth0,PYTHONPATH={Path(__file__).parents[1]}"
    began = time.time()
    cluster.run("sbatch", "--nodes=2", env, "--wrap", f"srun sh -c {shlex.quote(node)}")
    eventually(lambda: not cluster.jobs(), "the bare job", pause=0.5)
    first_step, last_line = json.loads(times.read_text())
    return [first_step - began, time.time() - last_line]


def ours(airflow: Any, script: Path, times: Path, *, defer: bool) -> list[float]:
    task = airflow.trigger("training", "train", script=str(script), args=[str(times)], nodes=2, defer=defer)
    task.wait_for("success")
    first_step, last_line = json.loads(times.read_text())
    # The worker logs this as it calls the operator, once it has parsed the DAG file.
    [log] = airflow.home.folder.glob(f"logs/*/run_id={task.run_id}/*/attempt=1.log")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    submit = next(index for index, record in enumerate(records) if record["event"].startswith("Running "))
    began = next(record for record in reversed(records[:submit]) if record["event"] == "::endgroup::")
    return [first_step - _seconds(began["timestamp"]), _seconds(task.details()["end_date"]) - last_line]


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name, slurm_cluster(name) as cluster:
        script, times = Path(name, "code/train.py"), Path(name, "times.json")
        script.parent.mkdir()
        script.write_text(SCRIPT)
        dags, env = (
            Path(__file__).parents[1] / "tests/slurm/dags",
            {"AIRFLOW_CONN_LOGIN": cluster.connection()},
        )
        with airflow_in(Path(name, "airflow"), dags, triggerer=True, **env) as airflow:
            found = interleaved(
                rounds,
                lambda: bare(cluster, script, times),
                lambda: ours(airflow, script, times, defer=False),
                lambda: ours(airflow, script, times, defer=True),
            )
    print(
        "| | To the first step | More than bare | From the script's last line to the end |\n|---|--:|--:|--:|"
    )
    for label, (start, end) in zip(("bare sbatch", "a task", "a deferred task"), found, strict=True):
        print(f"| {label} | {start:.1f} s | {start - found[0][0]:.1f} s | {end:.1f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args().rounds)
