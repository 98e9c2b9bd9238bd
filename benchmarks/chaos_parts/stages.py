"""The three operators: how each is set up, which moment of its life it is in, and what it made."""

import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from airflow_torch import PrepareOperator, RepartitionOperator, TorchrunOperator, features, open_dataset
from airflow_torch.prepare import chunks, pool
from chaos_parts.tries import COMMIT_POINTS, TaskProcess

GRACE_PERIOD = 10
_ROWS = 20_000


def write_source(file: Path) -> None:
    a, b, c = np.random.default_rng(0).normal(size=(3, _ROWS))
    pq.write_table(pa.table({"id": np.arange(_ROWS), "a": a, "b": b, "c": c, "y": a * b + c}), file)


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

    def __init__(self, upstream: Any) -> None:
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
    phases = ("start", "compute", "write", "commit")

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
        return [file.parent for file in self.workspace.glob("datasets/*/*/manifest.json")] + [
            file.parent / json.loads(file.read_text())["attempt"]
            for file in self.workspace.glob("datasets/*/current.json")
        ]

    def _begin(self) -> str:
        self._earlier = set(self.workspace.glob("datasets/*/*"))
        return str(self.workspace)

    def _new(self, name: str) -> bool:
        try:
            return any(
                file.parent not in self._earlier for file in self.workspace.glob(f"datasets/*/*/{name}")
            )
        except FileNotFoundError:  # removed as we looked
            return False


class Repartition(DataStage):
    name, share, kills_per_run = "repartition", 0.2, 6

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
