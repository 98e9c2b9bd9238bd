"""The three operators: how each is set up, which moment of its life it is in, and what it made."""

import json
import random
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from airflow_torch import (
    PrepareOperator,
    RepartitionOperator,
    TorchrunOperator,
    features,
    open_dataset,
)
from airflow_torch.cleanup.cleaner import Cleaner
from airflow_torch.cleanup.retention import CleanupConfig
from airflow_torch.errors import DamagedDataError
from airflow_torch.prepare import chunks, pool
from airflow_torch.storage.location import Location
from chaos_parts.tries import COMMIT_POINTS, TaskProcess

GRACE_PERIOD = 10
YESTERDAY, TODAY = range(5), range(2, 7)
_DAY_ROWS = 4000


def write_window(folder: Path, days: range) -> None:
    """The files of these days, and no others. Those that are there stay untouched."""
    wanted = {folder / f"day={day}": day for day in days}
    for old in set(folder.glob("day=*")) - wanted.keys():
        shutil.rmtree(old)
    for partition, day in wanted.items():
        if not partition.exists():
            partition.mkdir(parents=True)
            a, b, c = np.random.default_rng(day).normal(size=(3, _DAY_ROWS))
            ids = np.arange(_DAY_ROWS) + day * _DAY_ROWS
            pq.write_table(
                pa.table({"id": ids, "a": a, "b": b, "c": c, "y": a * b + c}), partition / "0.parquet"
            )


@dataclass
class KillPlan:
    """When to kill in one try."""

    is_due: Callable[[TaskProcess], bool]
    stop_at: str | None = None


class Stage:
    """`upstream` is its input. `marks` has the seconds at which the unbroken run entered each phase."""

    name: str
    phases: tuple[str, ...]
    share: float  # of the kills; the JVM costs most to start, and prepare least
    kills_per_run: int

    def __init__(self, upstream: Any, yesterday: Any = None) -> None:
        self.yesterday = yesterday  # its result on the window before it moved
        self.upstream = upstream
        self.marks: dict[str, float] = {}
        self.expected: dict[str, Any] = {}
        self.workspace = Path()

    def operator(self) -> Any:
        """For the next try."""
        raise NotImplementedError

    def phase(self, attempt: TaskProcess) -> str:
        raise NotImplementedError

    def plan_kill(self, phase: str, chance: random.Random) -> KillPlan:
        raise NotImplementedError

    def describe(self, result: Any) -> dict[str, Any]:
        """What must equal the unbroken run's."""
        raise NotImplementedError

    def published(self) -> list[Any]:
        """What another task could pick up now."""
        return []

    def fill_workspace(self, run: int) -> None:
        """Put there what earlier runs of the DAG would have left."""

    def after_try(self) -> list[str]:
        """Do what may happen before a retry, and name what has been harmed."""
        return []

    def _during(self, phase: str, chance: random.Random) -> KillPlan:
        """A uniform moment of the phase as it ran unbroken, or its end if that comes sooner."""
        place = self.phases.index(phase)
        end = min(seconds for name, seconds in self.marks.items() if self.phases.index(name) > place)
        delay, entered = chance.uniform(0, end - self.marks.get(phase, end)), []

        def is_due(attempt: TaskProcess) -> bool:
            now = self.phases.index(self.phase(attempt))
            if now == place and not entered:
                entered.append(time.monotonic())
            return now > place or (now == place and time.monotonic() > entered[0] + delay)

        return KillPlan(is_due)


class DataStage(Stage):
    """Every other run builds on the parts of `yesterday`'s result. A cleanup follows each try."""

    phases = ("start", "compute", "write", "commit")
    _inherited: Path | None = None

    def fill_workspace(self, run: int) -> None:
        self._inherited = None
        if run % 2:
            folder = Path(self.yesterday["uri"])
            shutil.copytree(folder.parents[1], self.workspace / "datasets", symlinks=True)
            self._inherited = self.workspace / folder.relative_to(folder.parents[2])

    def after_try(self) -> list[str]:
        config = CleanupConfig(keep_failed_days=7, grace_hours=0, dag_ids=None, dry_run=False)
        Cleaner(Location.parse(self.workspace), dry_run=False, check_stop=lambda: None).run(
            config, lambda *_: False
        )
        try:
            is_whole = not self._inherited or self.describe(self._inherited) == self.describe(self.yesterday)
        except DamagedDataError:
            is_whole = False
        return [] if is_whole else ["yesterday's dataset"]

    def phase(self, attempt: TaskProcess) -> str:
        if attempt.is_stopped() or self._new("manifest.json"):
            return "commit"
        return "write" if self._new("train") else "compute" if self._new("attempt.json") else "start"

    def plan_kill(self, phase: str, chance: random.Random) -> KillPlan:
        if phase == "commit":
            return KillPlan(TaskProcess.is_stopped, chance.choice(COMMIT_POINTS))
        return self._during(phase, chance)

    def describe(self, result: Any) -> dict[str, Any]:
        dataset = open_dataset(result)
        rows = {split: dataset.to_arrow(split).to_pydict() for split in dataset.rows}
        return {"rows": rows, "features": dataset.manifest.features}

    def published(self) -> list[Any]:
        found = [file.parent for file in self.workspace.glob("datasets/*/*/manifest.json")] + [
            file.parent / json.loads(file.read_text())["attempt"]
            for file in self.workspace.glob("datasets/*/current.json")
        ]
        return [folder for folder in found if folder != self._inherited]

    def _begin(self) -> str:
        self._earlier = set(self._folders())
        return str(self.workspace)

    def _folders(self) -> list[Path]:
        return [*self.workspace.glob("datasets/*/*"), *self.workspace.glob("datasets/parts/*/*")]

    def _new(self, name: str) -> bool:
        try:
            return any((folder / name).exists() for folder in set(self._folders()) - self._earlier)
        except FileNotFoundError:  # removed as we looked
            return False


class Repartition(DataStage):
    name, share, kills_per_run = "repartition", 0.2, 6

    def describe(self, result: Any) -> dict[str, Any]:
        """The order of a part's rows depends on which other parts were built with it."""
        dataset = open_dataset(result)
        return {"rows": {split: dataset.to_arrow(split).sort_by("id").to_pydict() for split in dataset.rows}}

    def operator(self) -> Any:
        return RepartitionOperator(
            task_id=self.name,
            workspace=self._begin(),
            source=str(self.upstream),
            splits={"train": 0.9, "valid": 0.1},
            key="id",
            shard_size="32KiB",
            spark_conf={"spark.sql.adaptive.coalescePartitions.initialPartitionNum": 8},
        )


def _with_product(batch: pa.RecordBatch) -> dict[str, Any]:
    return {**batch.to_pydict(), "ab": batch["a"].to_numpy() * batch["b"].to_numpy()}


class Prepare(DataStage):
    name, share, kills_per_run = "prepare", 0.4, 8

    def operator(self) -> Any:
        # Data this small would otherwise be one run, encoded inside the task.
        pool.SMALL_BYTES, chunks.MIN_CHUNK_BYTES, pool.usable_cores = 0, 32 << 10, lambda: 2
        return PrepareOperator(
            task_id=self.name,
            workspace=self._begin(),
            dataset=self.upstream,
            fitted_from=self.yesterday,
            reuse=True,
            transform=_with_product,
            features={
                "id": features.Column("id"),
                "x": features.Numeric(["a", "b", "c", "ab"]),
                "y": features.Column("y", dtype="float32"),
            },
        )


class Train(Stage):
    name, share, kills_per_run = "train", 0.4, 12
    phases = ("start", "epoch", "save", "end")

    def operator(self) -> Any:
        self._steps_file = self.workspace / "steps"
        self._steps_file.write_text("")
        self._earlier = set(self.workspace.glob("runs/*/*/*/*/checkpoints/*"))
        return TorchrunOperator(
            task_id=self.name,
            workspace=str(self.workspace),
            script=str(Path(__file__).with_name("train.py")),
            dataset=self.upstream,
            env={"CHAOS_STEPS": str(self._steps_file)},
            nproc_per_node=2,
            grace_period=GRACE_PERIOD,
        )

    def phase(self, attempt: TaskProcess) -> str:
        steps = self._steps()
        if not steps:
            return "start"
        return "end" if steps[-1] == self.expected.get("steps") else "save" if self._is_saving() else "epoch"

    def plan_kill(self, phase: str, chance: random.Random) -> KillPlan:
        if phase == "start":
            return self._during(phase, chance)
        if phase == "end":
            delay = chance.uniform(0, 0.1)
            return KillPlan(lambda attempt: self.phase(attempt) == "end" and not time.sleep(delay))
        steps = chance.randint(1, 35)
        return KillPlan(lambda attempt: len(self._steps()) >= steps and self.phase(attempt) in (phase, "end"))

    def describe(self, result: Any) -> dict[str, Any]:
        lines = map(json.loads, Path(result["uri"], "metrics.jsonl").read_text().splitlines())
        return {
            "weights": {name: array.tobytes() for name, array in load_file(result["model_uri"]).items()},
            "history": [(line["step"], line["metrics"]) for line in lines],
            "steps": result["steps"],
            "metrics": result["metrics"],
        }

    def _steps(self) -> list[int]:
        return [int(line) for line in self._steps_file.read_text().split("\n")[:-1]]

    def _is_saving(self) -> bool:
        """Whether this try's newest checkpoint lacks a rank's receipt."""
        newest = max(set(self.workspace.glob("runs/*/*/*/*/checkpoints/*")) - self._earlier, default=None)
        return newest is not None and not all((newest / f"rank-{r}-of-2.json").exists() for r in (0, 1))
