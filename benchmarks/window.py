"""A 30-day window of taxi trips moves by a day: the daily tasks beside a full build of the same window.

python -m benchmarks.window [parquet delta training] [--rows 6000000] [--folder kept]

Each task is timed from the start of a new Python to its end, so imports and the JVM count. Both sides take
their encoding from the day before. The full build has an empty workspace. `training` reads what `parquet`
has built, and a dataset in one piece, in which all days are shuffled together.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any

DAYS = 30
NUMBERS = ["passengers", "km", "minutes", "fare", "extra", "tolls", "pickup_lat", "pickup_lon"]
CATEGORIES = ["vendor", "payment", "pickup_zone", "dropoff_zone"]
SEEDS = 8


def day(number: int) -> date:
    return date(2026, 1, 1) + timedelta(number)


def trips(number: int, rows: int) -> Any:
    """Tips drift from day to day, so that training in the order of the days would show."""
    import numpy as np
    import pyarrow as pa

    draw = np.random.default_rng(number)
    km, payment, zones = draw.lognormal(1, 0.8, rows), draw.integers(4, size=rows), draw.zipf(1.3, (2, rows))
    minutes = km * draw.uniform(2, 5, rows)
    start = np.datetime64(day(number), "us") + np.sort(draw.integers(86_400, size=rows)) * 1_000_000
    odds = np.log(km) - 1.5 * (payment == 1) + np.sin(zones[0] % 260) + (number - DAYS / 2) / 10
    return pa.table(
        {
            "trip_id": np.arange(rows) + number * rows,
            "pickup_at": start,
            "dropoff_at": start + (minutes * 60).astype(int) * 1_000_000,
            "vendor": draw.choice(["Curb", "Creative Mobile", "Myle"], rows),
            "payment": np.array(["card", "cash", "voucher", "dispute"])[payment],
            "pickup_zone": (zones[0] % 260).astype("int32"),
            "dropoff_zone": (zones[1] % 260).astype("int32"),
            "passengers": pa.array(draw.integers(1, 7, rows), mask=draw.random(rows) < 0.03),
            "km": km.round(2),
            "minutes": minutes.round(1),
            "fare": (3 + 1.8 * km + 0.4 * minutes).round(2),
            "extra": draw.choice([0, 0.5, 1, 2.5], rows),
            "tolls": np.where(km > 10, 6.94, 0),
            "pickup_lat": draw.normal(40.75, 0.03, rows).round(5),
            "pickup_lon": draw.normal(-73.97, 0.04, rows).round(5),
            "tipped": draw.logistic(size=rows) < odds,
        }
    )


def add_day(kind: str, lake: Path, number: int, rows: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from deltalake import write_deltalake

    table = trips(number, rows)
    if kind == "delta":
        table = table.append_column("day", pa.repeat(day(number), rows))
        write_deltalake(lake, table, mode="append", partition_by=["day"])
    else:
        (lake / f"day={day(number)}").mkdir(parents=True)
        pq.write_table(table, lake / f"day={day(number)}/trips.parquet")


def run_task(task_id: str, **arguments: Any) -> Any:
    from airflow_torch import PrepareOperator, RepartitionOperator, features

    if task_id == "rows":
        return RepartitionOperator(
            task_id=task_id, splits={"train": 0.95, "valid": 0.05}, **arguments
        ).execute({})
    wanted = {
        "x": features.Numeric(NUMBERS),
        "c": features.Categorical(CATEGORIES),
        "y": features.Label("tipped"),
    }
    return PrepareOperator(task_id=task_id, features=wanted, **arguments).execute({})


def in_new_python(**arguments: Any) -> dict[str, Any]:
    """The task's result, with `seconds`."""
    with tempfile.NamedTemporaryFile("r") as result:
        began = time.perf_counter()
        task = json.dumps([result.name, arguments], default=str)
        subprocess.run(
            [sys.executable, "-m", "benchmarks.window", "--task", task], check=True, stdout=sys.stderr
        )
        return {**json.load(result), "seconds": time.perf_counter() - began}


def build(lake: Path, workspace: Path, last: int, fitted_from: str | None) -> list[dict[str, Any]]:
    window = {"day": (day(last - DAYS + 1), day(last))}
    rows = in_new_python(task_id="rows", source=lake, window=window, workspace=workspace)
    return [
        rows,
        in_new_python(task_id="data", dataset=rows["uri"], fitted_from=fitted_from, workspace=workspace),
    ]


def stored_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def loader_rate(dataset: str) -> float:
    from airflow_torch.training import Loader

    began = time.perf_counter()
    return sum(len(batch["y"]) for batch in Loader(dataset, batch_size=1024)) / (time.perf_counter() - began)


def validation_loss(dataset: str, seed: int) -> float:
    """Of a logistic regression, after an epoch at a constant learning rate."""
    import torch

    from airflow_torch.training import Loader

    torch.set_num_threads(1)
    weights = torch.zeros(len(NUMBERS), requires_grad=True)
    effects = torch.zeros(300, len(CATEGORIES), requires_grad=True)
    optimizer = torch.optim.Adam([weights, effects], 0.01)

    def loss(batch: Any) -> Any:
        odds = batch["x"] @ weights + effects.gather(0, batch["c"]).sum(1)
        return torch.nn.functional.binary_cross_entropy_with_logits(
            odds, batch["y"].float(), reduction="none"
        )

    for batch in Loader(dataset, batch_size=4096, seed=seed):
        optimizer.zero_grad()
        loss(batch).mean().backward()
        optimizer.step()
    with torch.no_grad():
        return float(torch.cat(list(map(loss, Loader(dataset, "valid", batch_size=4096)))).mean())


def measure(kind: str, folder: Path, rows: int) -> None:
    lake, workspace = folder / "lake", folder / "daily"
    for number in range(DAYS):
        add_day(kind, lake, number, rows // DAYS)
    fitted = build(lake, workspace, DAYS - 1, None)[1]["uri"]
    add_day(kind, lake, DAYS, rows // DAYS)
    before = stored_bytes(workspace)
    builds = {
        "daily": build(lake, workspace, DAYS, fitted),
        "full": build(lake, folder / "full", DAYS, fitted),
    }
    for name, tasks in builds.items():
        figures = (f"{task['rows_built']:,} rows in {task['seconds']:.1f} s" for task in tasks)
        print(f"{kind}, {name}: repartition {next(figures)}, prepare {next(figures)}")
    daily, full = (sum(task["seconds"] for task in builds[name]) for name in ("daily", "full"))
    growth = stored_bytes(workspace) - before
    print(f"{kind}: the daily tasks take {daily / full:.2f} of the full build's time")
    print(
        f"{kind}: the workspace grew by {growth / 1e6:.1f} MB; a day is {before / DAYS / 1e6:.1f} MB",
        flush=True,
    )


def shuffle_together(uri: str, workspace: Path) -> str:
    """The same splits in a dataset without parts."""
    import numpy as np

    from airflow_torch import open_dataset
    from airflow_torch.datasets.commit import begin_dataset
    from airflow_torch.spark.repartition.config import DEFAULT_SHARD_BYTES
    from airflow_torch.spark.repartition.shard_sizing import write_shards
    from airflow_torch.storage.location import Location

    dataset, shards = open_dataset(uri), {}
    with begin_dataset(Location.parse(workspace), None) as attempt:
        for split, count in dataset.rows.items():
            rows = dataset.to_arrow(split).take(np.random.default_rng(0).permutation(count)).to_batches()
            shards[split] = list(
                write_shards(attempt.folder, split, 0, rows, DEFAULT_SHARD_BYTES, uniform=True)
            )
        return attempt.commit("parquet", dataset.schema, shards).uri


def compare_training(folder: Path) -> None:
    from benchmarks.loader_parts.timing import warm_medians

    fitted = build(folder / "lake", folder / "daily", DAYS - 1, None)[1]["uri"]
    builds = {name: build(folder / "lake", folder / name, DAYS, fitted) for name in ("daily", "full")}
    datasets = {name: prepared["uri"] for name, (_, prepared) in builds.items()}
    if not (piece := folder / "one-piece.json").exists():
        rows = shuffle_together(builds["full"][0]["uri"], folder / "one-piece")
        prepared = in_new_python(
            task_id="data", dataset=rows, fitted_from=fitted, workspace=folder / "one-piece"
        )
        piece.write_text(json.dumps(prepared))
    datasets["one piece"] = json.loads(piece.read_text())["uri"]
    rates = warm_medians({name: partial(loader_rate, uri) for name, uri in datasets.items()})
    for name, uri in datasets.items():
        losses = ", ".join(f"{validation_loss(uri, seed):.4f}" for seed in range(SEEDS))
        print(f"{name}: {rates[name] / 1e6:.2f} million rows/s; validation losses {losses}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["parquet", "delta", "training"])
    parser.add_argument("--rows", type=int, default=6_000_000)
    parser.add_argument("--folder", type=Path, help="keeps the data, for a later `training`")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        Path(options.task[0]).write_text(json.dumps(run_task(**options.task[1])))
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        for kind in options.kinds:
            if kind == "training":
                compare_training(folder / "parquet")
            else:
                measure(kind, folder / kind, options.rows)
