"""What wide tables and JSON Lines cost, as ratios within one run.

python -m benchmarks.sources [wide] [json] [--rounds 3]
"""

import argparse
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from airflow_torch import PrepareOperator, SparkTorchHook, features
from airflow_torch.sources.listing import Source, list_source
from airflow_torch.spark.artifacts import ship_package
from airflow_torch.spark.sources.reading import read_source
from airflow_torch.training import Loader

WIDE_ROWS = 2000
JSON_ROWS = 2_000_000


def in_turns(jobs: list[Callable[[], object]], clock: Callable[[], float], rounds: int) -> list[float]:
    """The median seconds of each, after a round that warms them up. All must give the same."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        results = []
        for job, taken in zip(jobs, seconds, strict=True):
            began = clock()
            results.append(job())
            taken.append(clock() - began)
        assert all(result == results[0] for result in results), results
    return [median(taken[1:]) for taken in seconds]


def cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def wide(folder: Path, rounds: int) -> None:
    def load(file: Path) -> int:
        return sum(len(batch["c0"]) for batch in Loader(file, batch_size=256))

    def prepare(file: Path) -> dict[str, int]:
        columns = {"x": features.Numeric(pq.read_schema(file).names)}
        task = PrepareOperator(
            task_id="wide", workspace=folder / "w", dataset=file, features=columns, reuse=False
        )
        return task.execute({})["rows"]

    files = [folder / f"{count}.parquet" for count in (500, 5000)]
    for file in files:
        values = np.random.default_rng(0).random((int(file.stem), WIDE_ROWS))
        pq.write_table(pa.table({f"c{index}": column for index, column in enumerate(values)}), file)
    for job in (load, prepare):
        few, many = in_turns([lambda file=file, job=job: job(file) for file in files], cpu_seconds, rounds)
        print(
            f"{job.__name__}: {few:.2f} s of CPU for 500 columns, {many:.2f} s for 5,000: {many / few:.1f} "
            "times"
        )


def json_lines(folder: Path, rounds: int) -> None:
    def digest(rows: DataFrame) -> object:
        return rows.select(F.count("*"), F.bit_xor(F.xxhash64(*sorted(rows.columns)))).first()

    file, random = folder / "rows.jsonl", np.random.default_rng(0)
    with file.open("w") as stream:
        for number, fare in enumerate(random.random(JSON_ROWS).tolist()):
            place = {"zone": f"zone {number % 263}", "km": round(fare * 30, 2)}
            record = {"id": number, "fare": fare, "paid": fare > 0.1, "from": place, "stops": [number % 7, 3]}
            stream.write(json.dumps(record | {"note": None if number % 3 else "late, again"}) + "\n")
    with SparkTorchHook().session() as session:
        ship_package(session)

        def ours() -> object:
            source = Source({None: list_source(file, start=folder, format_name=None)})
            return digest(read_source(session, source, ordered=False)[None])

        own, sparks = in_turns(
            [ours, lambda: digest(session.read.json(str(file)))], time.perf_counter, rounds
        )
    size = file.stat().st_size / 1e6
    print(
        f"{size:.0f} MB of JSON Lines: {own:.1f} s, and {sparks:.1f} s by Spark's reader: {own / sparks:.2f} "
        "times"
    )


if __name__ == "__main__":
    parts = {"wide": wide, "json": json_lines}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        for part in arguments.parts:
            parts[part](Path(name), arguments.rounds)
