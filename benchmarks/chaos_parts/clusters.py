"""What the chaos run on a cluster can kill there, and what it can see of the jobs."""

import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Protocol

import psutil

from airflow_torch.node.processes import RANK_MODULE, wait_until
from tests.kubernetes.team import DAGS, running_team
from tests.support.slurm import slurm_cluster
from tests.support.training import survivors

TESTS = Path(__file__).parents[2] / "tests"


class Cluster(Protocol):
    victims: ClassVar[tuple[str, ...]]
    dags: Path
    airflow_env: dict[str, str]

    def kill(self, victim: str, run_id: str, folder: Path, chance: random.Random) -> list[str] | None:
        """The DAG runs whose job this may end. None if the training in `folder` has no such victim now."""

    def runs_of_live_jobs(self) -> list[str]: ...

    def count_jobs(self, run_id: str) -> int: ...

    def orphans(self) -> list[str]: ...

    def fetch(self, result: dict[str, Any], folder: Path) -> dict[str, Any]:
        """With its files on the local disk."""


def _choose_rank(folder: Path, chance: random.Random) -> psutil.Process | None:
    ranks = [process for process in survivors(folder) if process.cmdline()[3:4] == [RANK_MODULE]]
    return chance.choice(ranks) if ranks else None


class Slurm:
    victims = ("agent", "rank", "controller")
    dags = TESTS / "slurm/dags"

    def __init__(self, cluster: Any) -> None:
        self.airflow_env = {"AIRFLOW_CONN_LOGIN": cluster.connection()}
        self._cluster = cluster
        self._first_seen: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)  # by run, and by job

    def kill(self, victim: str, run_id: str, folder: Path, chance: random.Random) -> list[str] | None:
        if victim == "controller":
            self.runs_of_live_jobs()
            # It saves its state a few seconds late, and so forgets the newest jobs.
            recent = time.monotonic() - 10
            young = [run for run, jobs in self._first_seen.items() if max(jobs.values()) > recent]
            self._cluster.kill(victim)
            time.sleep(chance.uniform(0, 5))
            self._cluster.start(victim)
            return young
        if (rank := _choose_rank(folder, chance)) is None:
            return None
        (rank if victim == "rank" else rank.parents()[1]).kill()
        return [run_id]

    def runs_of_live_jobs(self) -> list[str]:
        listing = self._cluster.run("squeue", "--noheader", "--states=all", "--format=%i %j %T %k")
        live, with_processes = [], set()
        for process in self._cluster.processes():
            with suppress(psutil.Error):
                with_processes.add(process.environ().get("SLURM_JOB_NAME"))
        for job_id, name, state, run_id in re.findall(r"(\d+) (\S+) (\S+) .*run=(\S+)", listing):
            self._first_seen[run_id].setdefault((job_id, name), time.monotonic())
            # A controller that was killed just after a job had ended lists it as running for a while.
            live += [run_id] * (state == "PENDING" or (state == "RUNNING" and name in with_processes))
        self._repair()
        return live

    def _repair(self) -> None:
        """As an administrator would. A controller that reuses an id drains a node, and holds a job."""
        for node in set(
            self._cluster.run("sinfo", "--noheader", "--Node", "--states=drain", "--format=%N").split()
        ):
            self._cluster.run("scontrol", "update", f"nodename={node}", "state=resume")
        for job in self._cluster.jobs():
            if job["state"] == "PENDING" and "held" in job["reason"].lower():
                self._cluster.run("scontrol", "release", job["id"])

    def count_jobs(self, run_id: str) -> int:
        return len(self._first_seen[run_id])

    def orphans(self) -> list[str]:
        wait_until(lambda: time.sleep(1) or not (self._cluster.jobs() or self._cluster.processes()), 90)
        found = [str(job) for job in self._cluster.jobs()]
        for process in self._cluster.processes():
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def fetch(self, result: dict[str, Any], folder: Path) -> dict[str, Any]:
        return result


class Kubernetes:
    victims = ("pod", "rank")
    dags = DAGS

    def __init__(self, team: Any) -> None:
        self.airflow_env = team.env
        self.fetch = team.fetch
        self._team = team

    def kill(self, victim: str, run_id: str, folder: Path, chance: random.Random) -> list[str] | None:
        if (rank := _choose_rank(folder, chance)) is None:
            return None
        if victim == "rank":
            rank.kill()
            return [run_id]
        cluster, namespace, index = (
            self._team.cluster,
            self._team.name,
            rank.environ()["JOB_COMPLETION_INDEX"],
        )
        selector = f"--selector=airflow-torch/run={run_id},batch.kubernetes.io/job-completion-index={index}"
        if not (pods := self._team.get("pods", selector, "--field-selector=status.phase=Running")):
            return None
        name = pods[0]["metadata"]["name"]
        delete = ["delete", "pod", name, "-n", namespace, "--wait=false", "--ignore-not-found"]
        ways = [
            lambda: cluster.evict(namespace, name),
            lambda: cluster.kubectl(*delete),
            lambda: cluster.kubectl(*delete, "--force", "--grace-period=0"),
            rank.parents()[1].kill,
        ]
        chance.choice(ways)()
        return []

    def runs_of_live_jobs(self) -> list[str]:
        return [job["metadata"]["labels"]["airflow-torch/run"] for job in self._team.get("jobs")]

    def count_jobs(self, run_id: str) -> int:
        return len(self._team.jobs_of(run_id))

    def orphans(self) -> list[str]:
        wait_until(lambda: time.sleep(1) or not self._team.left(), 30)
        return [*self._team.left(), *map(str, self._team.cluster.processes())]


@contextmanager
def _slurm(folder: Path) -> Iterator[Cluster]:
    with slurm_cluster(folder) as cluster:
        yield Slurm(cluster)


@contextmanager
def _kubernetes(folder: Path) -> Iterator[Cluster]:
    with running_team(folder, folder) as team:
        yield Kubernetes(team)


CLUSTERS = {"slurm": _slurm, "kubernetes": _kubernetes}
