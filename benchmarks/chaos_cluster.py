"""Kills at random what takes part in trainings on a cluster: `python -m benchmarks.chaos_cluster slurm`.

A real Airflow keeps a few trainings of two nodes going, deferred and not. It takes root, as the tests do.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chaos_parts.clusters import CLUSTERS, Cluster
from tests.support.scheduler import airflow_in
from tests.support.training import assert_same_training, regression_dataset, resumable_task

FAULTS = ("wrong weights", "false successes", "failed tasks", "orphans", "second jobs")
ARGS = ["--epochs", 20, "--every", 5]
AT_ONCE = 3
_END_SECONDS = 900


@dataclass
class Training:
    task: Any
    folder: Path
    jobs_allowed: int = 1  # one more for each kill that ends its job
    has_ended: bool = False


class Campaign:
    def __init__(self, folder: Path, cluster: Cluster, airflow: Any, seed: int) -> None:
        self.kills: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.trainings: list[Training] = []
        self._folder, self._cluster, self._airflow = folder, cluster, airflow
        self._chance = random.Random(seed)
        self._dataset = regression_dataset(folder / "data")
        self._expected = resumable_task(folder / "unbroken", self._dataset, args=ARGS).run()

    def run(self, kills: int) -> None:
        victims = ("worker", "triggerer", *self._cluster.victims)
        while self.kills.total() < kills:
            while len(self._running()) < AT_ONCE:
                self._trigger()
            self._watch(self._chance.uniform(1, 5))
            # Some victims are seldom there, and would otherwise get few of the kills.
            fewest = min(self.kills[name] for name in victims)
            choices = [
                (name, one) for name in victims if self.kills[name] <= fewest + 2 for one in self._running()
            ]
            for victim, training in self._chance.sample(choices, len(choices)):
                with suppress(psutil.NoSuchProcess):
                    if self._kill(victim, training):
                        self.kills[victim] += 1
                        print(f"{self.kills.total()}: {victim}", flush=True)
                        break
        for training in self._running():
            (training.folder / "control/pause").unlink()
        deadline = time.monotonic() + _END_SECONDS
        while self._running() and time.monotonic() < deadline:
            self._watch(1)
        self.faults["failed tasks"] += len(self._running())
        for orphan in self._cluster.orphans():
            self._fault("orphans", orphan)

    def _running(self) -> list[Training]:
        return [training for training in self.trainings if not training.has_ended]

    def _trigger(self) -> None:
        folder = resumable_task(self._folder / f"run-{len(self.trainings)}", self._dataset).folder
        (folder / "control/pause").write_text("0.5")
        settings = {
            "script": str(folder / "train.py"),
            "args": ARGS,
            "env": {"CONTROL": str(folder / "control")},
        }
        settings |= {"dataset": self._dataset, "nodes": 2, "defer": len(self.trainings) % 2 == 0}
        self.trainings.append(Training(self._airflow.trigger("training", "train", **settings), folder))

    def _kill(self, victim: str, training: Training) -> bool:
        """Whether there was such a victim."""
        if victim == "triggerer":
            self._airflow.kill(victim)
            self._airflow.start(victim)
            return True
        if victim != "worker":
            ended = self._cluster.kill(victim, training.task.run_id, training.folder, self._chance)
            for one in self.trainings:
                one.jobs_allowed += one.task.run_id in (ended or ())
            return ended is not None
        if processes := self._airflow.task_processes(training.task):
            supervisor, task = processes
            for end in self._chance.choice(
                [[supervisor.terminate], [task.kill], [supervisor.kill, task.kill]]
            ):
                end()
        return bool(processes)

    def _watch(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for run_id, count in Counter(self._cluster.runs_of_live_jobs()).items():
                if count > 1:
                    self._fault("second jobs", f"{run_id} has {count} at once")
            time.sleep(1)
        for training in self._running():
            if (state := training.task.details()["state"]) in ("success", "failed"):
                training.has_ended = True
                self._check(training, state)

    def _check(self, training: Training, state: str) -> None:
        task = training.task
        if (jobs := self._cluster.count_jobs(task.run_id)) > training.jobs_allowed:
            self._fault("second jobs", f"{task.run_id} has had {jobs}")
        if state == "failed":
            self._fault("failed tasks", task.run_id)
        elif task.result()["steps"] != self._expected["steps"] or not task.result()["model_uri"]:
            self._fault("false successes", task.run_id)
        else:
            try:
                assert_same_training(self._cluster.fetch(task.result(), training.folder), self._expected)
            except AssertionError as error:
                self._fault("wrong weights", f"{task.run_id}: {error}")

    def _fault(self, kind: str, detail: str) -> None:
        self.faults[kind] += 1
        print(f"FAULT, {kind}: {detail[:500]}", flush=True)


def main(cluster: str, seed: int, kills: int) -> int:
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    folder.chmod(0o755)
    with (
        CLUSTERS[cluster](folder) as started,
        airflow_in(folder / "airflow", started.dags, triggerer=True, **started.airflow_env) as airflow,
    ):
        campaign = Campaign(folder, started, airflow, seed)
        campaign.run(kills)
    print(f"\n{len(campaign.trainings)} trainings in {time.monotonic() - began:.0f} s, with seed {seed}.")
    print("Kills:", ", ".join(f"{name} {count}" for name, count in sorted(campaign.kills.items())))
    print(", ".join(f"{campaign.faults[fault]} {fault}" for fault in FAULTS))
    if campaign.faults.total():
        print(f"Logs and the workspace are kept in {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cluster", choices=CLUSTERS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=100)
    sys.exit(main(**vars(parser.parse_args())))
